"""A shard in an earlier format, made by hand from a current one. test_upgrades.py has real ones."""

import msgspec
import pytest

from whicharm.live import keys
from whicharm.live.store import Unavailable
from whicharm.model import events
from whicharm.model.experiment import shard_of_name
from whicharm.problems import Problem

pytestmark = pytest.mark.storage

SHARD = keys.of_shard(shard_of_name("test"))


def old_form(encoded):
    match events.decoder.decode(encoded):
        case events.Trials():
            return msgspec.msgpack.encode(msgspec.msgpack.decode(encoded)[:-1])
        case events.Rewards() as event:
            answers = [event.preferred.get(place, -1) for place in range(len(event.rewards))]
            fields = event.experiment_id, event.rewarded_at_ms, answers, event.event_ids, 0, 0, True
            return msgspec.msgpack.encode([2, *fields])
        case events.Erasure() as event:
            return msgspec.msgpack.encode([3, *event.user_ids])


@pytest.fixture(params=["2", "3"])
def old(service, request):
    """The service, on a shard of an earlier format in which a duel's trials, answers and an erasure wait."""
    service.create(kind="duel", policy="uniform", public=True)
    for number in range(20):
        duel = service.choose(user_id=f"u{number}")
        answer = [{"preferred": duel["variant"]}, {"preferred": duel["rival"]}, {"tie": True}][number % 3]
        assert service.reward(duel, **answer) == "counted"
    experiment, command = service.parts.reports.experiment("test"), service.store.command
    shard = service.parts.shards.live[experiment.shard]
    shard.erase([experiment.id], {"u0": service.parts.gateway.signer.user_hash("u0")})
    entries, _ = shard.read(10**6, shard.peek().cursor, b"+")
    command("DEL", SHARD.events)
    for entry in entries:
        entry_id, token = entry.cursor.split()
        command(
            "XADD", SHARD.events, entry_id, "token", token, "event", old_form(entry.event), "note", entry.note
        )
    record = command("HGET", SHARD.experiments, experiment.id)
    command("HSET", SHARD.experiments, experiment.id, record.replace(b'"public":true', b'"public":null'))
    command("HSET", SHARD.status, "format", request.param)
    return service


def assert_all_arrives(service, trials=20):
    rows = {row["user_id"]: row["reward"] for row in service.history()}
    assert len(rows) == trials
    assert [rows[user] for user in (None, "u1", "u2", "u18")] == [1, 0, 0.5, 1]
    experiment = service.parts.reports.experiment("test")
    shard = service.parts.shards.live[experiment.shard]
    assert (shard.peek().format, shard.experiment(experiment.id)) == (keys.FORMAT, experiment)
    assert service.sql("SELECT * FROM set_aside") == []
    assert service.audit().faults == []


def test_an_old_snapshot_under_a_running_service_is_not_read_until_it_is_converted(old):
    with pytest.raises(Unavailable):
        old.audit()
    assert old.choose(user_id="new")["counted"]
    assert_all_arrives(old, 21)


@pytest.mark.parametrize("has_status", [True, False])
def test_a_conversion_that_is_cut_short_goes_on_later_and_keeps_what_came_meanwhile(
    old, monkeypatch, has_status
):
    run, calls = old.store.run, []

    def fail_once(script, *rest):
        if script == "upgrade":
            calls.append(script)
            if len(calls) == 2:
                raise Unavailable("gone")
            if len(calls) == 3:
                old.choose(user_id="new")
        return run(script, *rest)

    monkeypatch.setattr(old.store, "run", fail_once)
    if not has_status:
        old.store.command("DEL", SHARD.status)
    with pytest.raises(Unavailable):
        old.parts.shards.upgrade()
    assert_all_arrives(old, 21)


@pytest.mark.parametrize("calls_before", [0, 1])
def test_two_nodes_may_convert_at_once(old, monkeypatch, calls_before):
    run, calls = old.store.run, []

    def let_another_go_first(script, *rest):
        if script == "upgrade":
            if len(calls) == calls_before:
                monkeypatch.undo()
                old.parts.shards.upgrade()
            calls.append(script)
        return run(script, *rest)

    monkeypatch.setattr(old.store, "run", let_another_go_first)
    old.parts.shards.upgrade()
    assert_all_arrives(old)


def test_format_4s_rescaled_counts_are_converted_once_and_then_corrected_from_sql(service):
    service.create(reward_range=[-10, 30], missing_reward=20, direction="lower")
    service.reward_many(service.choose_many(2, eligible=["a"]), reward=10)
    service.drain()
    experiment, command = service.parts.reports.experiment("test"), service.store.command
    shard, counts = service.parts.shards.live[experiment.shard], keys.of_experiment(experiment.id).counts
    command("HSET", counts, b"S\0\0\0", 1, b"Q\0\0\0", 0.5, "advice", "old", "model", "old")
    command("HDEL", counts, "lowest", "highest")
    for _ in range(2):
        command("HSET", SHARD.status, "format", "4")
        service.parts.shards.upgrade()
        live = shard.counts(experiment)
        assert (live.counts.total.sum(), live.counts.squares.sum(), live.extremes) == (20, 200, (-10, 30))
    assert service.choose()["reason"] == "policy"
    service.drain()
    assert (shard.counts(experiment).extremes, shard.loads()) == ((0, 10), {})
    assert service.audit().faults == []


def test_a_full_redis_is_converted(old):
    old.store.on_each_primary(lambda server: server.config_set("maxmemory", 1))
    try:
        old.parts.shards.upgrade()
    finally:
        old.store.on_each_primary(lambda server: server.config_set("maxmemory", 0))
    assert_all_arrives(old)


@pytest.mark.parametrize(("field", "value"), [("installation", "another"), ("format", "99")])
def test_a_shard_of_another_database_or_a_later_release_is_left_alone(old, field, value):
    old.store.command("HSET", SHARD.status, field, value)
    before = old.store.command("HGETALL", SHARD.status), old.store.command("XRANGE", SHARD.events, "-", "+")
    with pytest.raises(Problem):
        old.parts.binding.verify()
    with pytest.raises(Unavailable):
        old.parts.shards.step(shard_of_name("test"))
    assert before == (
        old.store.command("HGETALL", SHARD.status),
        old.store.command("XRANGE", SHARD.events, "-", "+"),
    )
