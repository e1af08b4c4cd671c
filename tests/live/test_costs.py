"""What a decision costs, counted rather than timed."""

import gc
import json
import tracemalloc

import pytest
from sqlalchemy import event

from whicharm.history import experiments
from whicharm.live import assignments, keys, store

pytestmark = pytest.mark.storage


def test_without_links_a_decision_or_reward_is_one_round_trip_and_no_sql(service, monkeypatch):
    service.create()
    for _ in range(4):
        service.choose_many(1000)
    service.reward(service.choose())
    trips, statements = service.watch_round_trips(monkeypatch), []
    event.listen(service.database.engine, "before_cursor_execute", lambda *call: statements.append(call))
    for n in range(20):
        service.reward(service.choose())
        service.choose(user_id=n)
        service.choose(user_id=n)
        service.reward(experiment="test", user_id=n)
    service.reward_many(service.choose_many(50))
    assert ([len(scripts) for scripts in trips], statements) == ([1] * 102, [])


def test_once_there_are_links_a_batch_with_ids_takes_one_more_round_trip_and_no_sql(service, monkeypatch):
    service.create()
    for _ in range(4):
        service.choose_many(1000)
    service.reward(service.choose(user_id="u", anonymous_id="d"))
    trips, statements = service.watch_round_trips(monkeypatch), []
    event.listen(service.database.engine, "before_cursor_execute", lambda *call: statements.append(call))
    service.reward(service.choose())
    assert trips == [["choose"], ["reward"]]
    trips.clear()
    service.choose_many(20, users="new")
    service.choose(user_id="v", anonymous_id="e")
    service.reward(experiment="test", anonymous_id="d")
    assert trips == [["resolve"], ["choose"]] * 2 + [["resolve"], ["reward"]]
    assert statements == []


def bytes_by_key(service):
    service.drain()
    return service.on_each_key(lambda server, key: server.memory_usage(key, samples=0))


def test_an_anonymous_trial_costs_redis_under_20_bytes_and_they_expire(service):
    service.create(window_seconds=600)
    service.choose()
    before = sum(bytes_by_key(service).values())
    for _ in range(20):
        service.reward_many(service.choose_many(1000)[:100])
    after, marks = (
        bytes_by_key(service),
        keys.of_experiment(service.parts.reports.experiment("test").id).marks,
    )
    assert sum(after.values()) - before <= 20 * 20_000
    assert sum(after.values()) - after[marks] - before < 3000
    assert 0 < service.store.command("PTTL", marks) <= 660_000
    # On a busy experiment the key never expires, so later rewards clear the old marks.
    service.clock.advance(661)
    service.reward_many(service.choose_many(1000))
    assert service.store.command("ZCARD", marks) == 1000


def test_a_sticky_user_costs_redis_under_200_bytes_however_long_the_id(service):
    service.create()
    for batch in range(10):
        service.reward_many(service.choose_many(1000, users=f"{'x' * 200}{batch}-")[:100])
    assert sum(bytes_by_key(service).values()) <= 200 * 10_000


@pytest.mark.parametrize(
    ("fields", "most_bytes"),
    [
        ({"user_id": "u", "anonymous_id": "d"}, 320),
        ({"user_id": "u", "defer": True}, 300),
        ({"defer": True}, 80),
    ],
    ids=["device", "deferred user", "deferred"],
)
def test_links_and_deferred_decisions_cost_redis_what_the_docs_say(service, fields, most_bytes):
    service.create()
    for batch in range(10):
        own = (
            {name: f"{each}{batch}-{n}" if name.endswith("id") else each for name, each in fields.items()}
            for n in range(1000)
        )
        requests = [{"experiment": "test", **each} for each in own]
        decisions = service.ok("POST", "/choose/batch", {"requests": requests})["results"]
        if "user_id" not in fields:
            service.ok(
                "POST",
                "/expose/batch",
                {"requests": [{"decision_id": each["decision_id"]} for each in decisions]},
            )
        if fields != {"user_id": "u", "defer": True}:
            service.reward_many(decisions[:100])
    assert sum(bytes_by_key(service).values()) <= most_bytes * 10_000


@pytest.fixture
def sent_commands(monkeypatch):
    """The number of arguments in each command, by round trip."""
    trips, execute, pipelined = [], store.Store._execute, store._pipelined
    monkeypatch.setattr(
        store.Store, "_execute", lambda self, words: trips.append([len(words)]) or execute(self, words)
    )
    monkeypatch.setattr(
        store, "_pipelined", lambda client, each: trips.append([*map(len, each)]) or pipelined(client, each)
    )
    return trips


def test_no_command_has_more_arguments_than_a_serverless_redis_takes(service, sent_commands):
    service.create(
        variants=[f"v{n}" for n in range(700)], policy="uniform", aggregate="sum", reward_range=[0, 5]
    )
    for batch in range(3):
        decisions = service.choose_many(1000, users=f"u{batch}-", defer=True)
        assert set(service.reward_many(decisions, event_id="first", reward=0.5)) == {"counted"}
    twice = [
        {"decision_id": each["decision_id"], "event_id": "second", "reward": 1} for each in decisions[:500]
    ] * 2
    statuses = [
        each["status"] for each in service.ok("POST", "/reward/batch", {"requests": twice})["results"]
    ]
    assert statuses == ["counted"] * 500 + ["duplicate"] * 500
    service.drain()
    service.restore_redis({})
    service.drain()
    assert set(service.reward_many(decisions, event_id="first", reward=0.5)) == {"duplicate"}
    service.patch(reward_range=[0, 10])
    service.drain()
    assert service.audit().faults == []
    assert 3000 < max(map(max, sent_commands)) < 4000


def test_a_batch_that_reaches_many_experiments_goes_in_short_round_trips(service, sent_commands, monkeypatch):
    monkeypatch.setattr(assignments, "_ENROLMENTS_AT_ONCE", 3000)
    names = [f"test{number}" for number in range(12)]
    for name in names:
        service.create(name, metric="order")
        service.choose_many(500, name, users="u")
    service.drain()
    sent_commands.clear()
    requests = [{"user_id": f"u{n % 500}", "metric": "order"} for n in range(1000)]
    results = service.ok("POST", "/reward/batch", {"requests": requests})["results"]
    assert [[each["status"] for each in result["results"]] for result in results] == (
        [["counted"] * 12] * 500 + [["duplicate"] * 12] * 500
    )
    assert max(map(sum, sent_commands)) < 10_000
    assert service.report(names[-1])["reward_statuses"]["counted"] == 500


def test_a_short_eligible_list_takes_little_room_among_many_variants(service):
    service.create(variants=[f"v{n}" for n in range(1000)], window_seconds=1)
    lists = [[f"v{n}", f"v{999 - 3 * n}"] for n in range(100)]
    service.ok(
        "POST", "/choose/batch", {"requests": [{"experiment": "test", "eligible": each} for each in lists]}
    )
    service.clock.advance(2)
    assert sorted(list(row["allocation"]) for row in service.history()) == sorted(lists)
    assert service.sql("SELECT max(length(probabilities)) FROM allocations") == [(40,)]
    assert service.report()["verdict"]["judged_trials"] == 100


def test_a_large_definition_is_never_parsed_whole_and_its_old_versions_are_not_kept(service):
    variants = [{"name": f"v{n}", "payload": [[]] * 5000} for n in range(100)]
    body = json.dumps({"name": "test", "variants": variants}, separators=",:")
    tracemalloc.start()
    try:
        assert service.send("POST", "/admin/experiments", data=body).status_code == 201
        assert service.send("GET", "/admin/experiments/test/changes").status_code == 200
        assert tracemalloc.get_traced_memory()[1] < 15 * len(body)  # parsed, it is 21 times the text
        for number in range(40):
            service.send("PATCH", "/admin/experiments/test", {"description": str(number)})
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 30 * len(body)
    finally:
        tracemalloc.stop()
    assert service.choose()["payload"] == [[]] * 5000


def test_a_page_of_large_definitions_ends_early(service, monkeypatch):
    monkeypatch.setattr(experiments, "_PAGE_BYTES", 25_000)
    for name in "abc":
        service.create(name, [{"name": "a", "payload": "x" * 10_000}, "b"])
    first = service.ok("GET", "/admin/experiments")
    second = service.ok("GET", f"/admin/experiments?cursor={first['next']}")
    assert [[each["name"] for each in page["experiments"]] for page in (first, second)] == [["a", "b"], ["c"]]
    assert second["next"] is None
