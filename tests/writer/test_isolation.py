"""No event, failing job or long piece of work holds up another experiment."""

import pytest

from tests.support.service import name_in_shard
from whicharm.admin import changes
from whicharm.history import experiments, ledgers, sequential_tests, totals, trials
from whicharm.live import keys
from whicharm.model import events
from whicharm.model.experiment import SHARDS, shard_of_name
from whicharm.writer import ingest, loop, shards

pytestmark = pytest.mark.storage


NEIGHBOUR, LATER = name_in_shard(shard_of_name("test")), name_in_shard(SHARDS - 1)


@pytest.fixture
def thin_slices(monkeypatch):
    """A round then takes one page of each kind of long work, and an admin call none."""
    monkeypatch.setattr(shards, "SLICE_SECONDS", 0)
    monkeypatch.setattr(loop, "_OTHER_WORK_SECONDS", 60)
    monkeypatch.setattr(trials, "PAGE_TRIALS", 50)
    monkeypatch.setattr(experiments, "_ROWS_AT_ONCE", 50)
    monkeypatch.setattr(changes.Admin, "_finish_jobs", lambda *_: None)


def stored_trials(service, name):
    return service.ok("GET", f"/admin/experiments/{name}/report")["trials"]


def test_after_a_restore_a_reward_for_a_variant_that_is_gone_is_refused(service):
    service.create()
    backup = service.sql_contents()
    service.patch(variants=["c"])
    decision = service.choose(user_id="u", eligible=["c"])
    service.drain()
    service.restore_sql(backup)
    service.drain()
    refused = service.send("POST", "/reward", {"decision_id": decision["decision_id"]})
    assert (refused.status_code, refused.json["code"]) == (404, "unknown_decision")
    assert service.choose(user_id="u")["reason"] == "policy"
    assert service.audit().ok


@pytest.mark.parametrize(
    ("change", "lost", "kept"),
    [
        ({"variants": ["c"]}, {"segment": "eu", "eligible": ["c"]}, {"segment": "eu", "eligible": ["a"]}),
        ({"segments": ["eu", "us"]}, {"segment": "us"}, {"segment": "eu"}),
    ],
    ids=["variant", "segment"],
)
def test_after_a_restore_events_that_fit_no_more_are_set_aside(service, change, lost, kept):
    service.create(segments=["eu"])
    service.create(LATER)
    backup = service.sql_contents()
    service.patch(**change)
    service.reward_many(service.choose_many(5, users="lost", **lost))
    service.reward_many(service.choose_many(7, users="kept", **kept))
    service.choose(LATER)
    service.restore_sql(backup)

    assert (service.report()["trials"], sum(service.column("successes"))) == (7, 7)
    assert stored_trials(service, LATER) == 1
    aside = service.sql("SELECT source, reason, count(*) FROM set_aside GROUP BY 1, 2 ORDER BY 1")
    assert aside == [(source, "it does not fit the stored definition", 5) for source in ("rewards", "trials")]
    assert [service.choose(user_id=user, segment="eu")["reason"] for user in ("lost0", "kept0")] == [
        "policy",
        "sticky",
    ]
    assert service.audit().ok


def test_after_a_restore_a_trial_drawn_beside_a_lost_variant_has_its_chance_among_the_rest(service):
    service.create(policy="uniform")
    backup = service.sql_contents()
    service.patch(variants=["c"])
    kept = [each for each in service.choose_many(900) if each["variant"] != "c"]
    service.restore_sql(backup)
    rows = service.history()
    assert len(rows) == len(kept)
    assert {(row["probability"], *row["allocation"].items()) for row in rows} == {
        (0.5, ("a", 0.5), ("b", 0.5))
    }
    assert service.report()["health"][0]["ok"]


def test_an_event_that_makes_the_writer_raise_is_set_aside_alone(service):
    service.create()
    experiment = service.parts.reports.experiment("test")
    service.choose_many(3)
    ragged = events.encode(events.Trials(experiment.id, {}, [1], b"short", [], []))
    service.store.command("XADD", keys.of_shard(experiment.shard).events, "*", "token", 1, "event", ragged)
    service.choose_many(4)
    assert service.report()["trials"] == 7
    assert service.sql("SELECT source FROM set_aside") == [("stream",)]


@pytest.mark.parametrize(
    ("job", "module", "function", "field"),
    [
        ("judge", ledgers, "write_gain", "matured_trials"),
        ("compare", sequential_tests, "write", "judged_trials"),
    ],
)
def test_only_the_verdict_of_an_experiment_whose_job_fails_waits(
    service, monkeypatch, caplog, job, module, function, field
):
    def failing(connection, experiment, *rest):
        if experiment.name == "test":
            raise FloatingPointError
        return working(connection, experiment, *rest)

    def judged(name):
        return service.report(name)["verdict"][field]

    working, names = getattr(module, function), ("test", NEIGHBOUR, LATER)
    monkeypatch.setattr(module, function, failing)
    for name in names:
        service.create(name, window_seconds=1)
        service.choose_many(20, name)
    service.clock.advance(2)
    assert [judged(name) for name in names] == [0, 20, 20]
    assert service.choose()["counted"] and service.report()["trials"] == 21
    assert f'whicharm_failing_jobs{{job_name="{job}"}} 1.0' in service.send("GET", "/metrics").text
    assert service.audit().faults[0].startswith(f"test: the job `{job}` fails with FloatingPointError")
    assert caplog.text.count(f"The job {job} failed for test") == 1

    monkeypatch.undo()
    service.clock.advance(31)
    assert judged("test") == 21
    assert f'whicharm_failing_jobs{{job_name="{job}"}} 0.0' in service.send("GET", "/metrics").text
    assert service.audit().ok


def test_an_experiment_whose_rollups_cannot_be_read_is_still_reloaded_and_counted(service):
    for name in ("test", NEIGHBOUR):
        service.create(name)
        service.choose(name, user_id="u")
        service.drain()
    service.sql("UPDATE cohorts SET sums = (SELECT expected FROM progress LIMIT 1)")
    service.restore_redis({})
    service.drain()
    assert [service.choose(user_id=user)["reason"] for user in "uv"] == ["sticky", "policy"]
    service.drain()
    assert service.sql("SELECT count(*) FROM trials") == [(3,)]
    assert service.parts.reports.failing_jobs()["weigh"] == 2


def test_the_writer_reads_a_backlog_by_its_size(service, monkeypatch):
    monkeypatch.setattr(ingest, "_BYTES_AT_ONCE", 50_000)
    service.create()
    for batch in range(5):
        service.choose_many(100, users=f"{'x' * 240}{batch}-")  # 28 kB
    assert not service.parts.writer.round()
    assert stored_trials(service, "test") == 200


def test_small_experiments_serve_while_a_large_one_is_reloaded(service, thin_slices):
    for name in ("test", NEIGHBOUR, LATER):
        service.create(name)
    large = service.choose_many(1000, users="u")
    service.reward_many(large[:100])
    service.drain()
    service.restore_redis({})
    service.parts.writer.round()
    assert [service.choose(name)["reason"] for name in (NEIGHBOUR, LATER, "test")] == [
        "policy",
        "policy",
        "fallback",
    ]
    service.patch(NEIGHBOUR, description="changed meanwhile")
    for _ in range(5):
        service.parts.writer.round()
    assert (service.choose()["reason"], stored_trials(service, NEIGHBOUR)) == ("fallback", 1)
    for user in ("u0", "u999"):
        service.ok("POST", "/admin/erasures", {"user_id": user})

    service.another_worker()  # any node can finish the load
    assert [each["decision_id"] for each in service.choose_many(999, users="u")[1:]] == [
        each["decision_id"] for each in large[1:999]
    ]
    assert service.choose(user_id="u999")["reason"] == "policy"
    assert service.reward_many(large[99:101]) == ["duplicate", "counted"]
    assert service.audit().ok


def test_a_deletion_holds_at_once_and_its_rows_go_in_slices(service, thin_slices):
    service.create()
    service.reward_many(service.choose_many(300, users="u")[:120])
    service.patch(state="archived")
    assert service.send("DELETE", "/admin/experiments/test").status_code == 204
    assert service.send("POST", "/choose", {"experiment": "test"}).status_code == 404
    service.parts.writer.round()
    assert service.sql("SELECT count(*) FROM rewards") == [(69,)]
    service.ok("POST", "/admin/erasures", {"user_id": "u1"})
    assert service.sql("SELECT count(user_id) FROM trials") == [(299,)]
    service.create()
    assert service.choose(user_id="u0")["reason"] == "policy"
    assert service.report()["trials"] == 1
    assert service.sql("SELECT count(*) FROM trials") == [(1,)]
    assert service.sql("SELECT * FROM deletions") == []


def test_events_that_one_experiments_rollups_fail_on_are_set_aside_where_an_erasure_finds_them(
    service, monkeypatch
):
    def extend(connection, experiment, *rest):
        assert experiment.name != "test"

    monkeypatch.setattr(totals, "extend_curve", extend)
    for name in ("test", NEIGHBOUR):
        service.create(name)
    for name in ("test", NEIGHBOUR):
        service.choose(name, user_id="u")
    assert (service.report()["trials"], stored_trials(service, NEIGHBOUR)) == (0, 1)
    assert service.sql("SELECT source, user_id FROM set_aside") == [("trials", "u")]
    assert service.audit().ok


def test_anonymous_trials_are_reloaded_in_slices_too(service, thin_slices):
    service.create()
    service.choose_many(1000)
    service.drain()
    service.restore_redis({})
    assert [service.parts.writer.round() for _ in range(5)] == [False] * 5


def test_the_writer_rests_although_trials_mature_in_every_round(service):
    service.create(window_seconds=1)
    for _ in range(30):
        service.choose()
        service.clock.advance(0.1)
        assert service.parts.writer.round()
    assert service.report()["verdict"]["matured_trials"] == 16


def test_the_writer_rests_although_routine_jobs_are_left_but_not_if_others_are(service, monkeypatch):
    service.create()
    service.drain()
    service.choose()
    service.clock.advance(30)
    monkeypatch.setattr(loop, "_OTHER_WORK_SECONDS", -1)
    assert not service.parts.writer.round()
    assert service.parts.writer.round(routine_can_wait=True)
    service.clock.advance(8 * 86_400)  # the trial is now due to be judged
    assert not service.parts.writer.round(routine_can_wait=True)
