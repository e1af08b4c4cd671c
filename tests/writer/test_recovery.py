"""Redis and SQL that disagree, made to by hand so that each step can be watched."""

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from tests.support.service import name_in_shard
from whicharm.history import experiments, tables
from whicharm.live import keys
from whicharm.live.store import Unavailable
from whicharm.model.experiment import LINK_SHARD, shard_of_name

pytestmark = pytest.mark.storage


def reward_status(service, decision):
    return service.send("POST", "/reward", {"decision_id": decision["decision_id"]}).status_code


def test_the_migrations_give_exactly_the_tables(service):
    with service.database.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_an_emptied_redis_falls_back_until_it_is_rebuilt_with_all_it_held(service):
    service.create()
    service.create("done", state="concluded", winner="b")
    decisions = service.choose_many(300, users="u")
    service.reward_many(decisions[:30])
    service.drain()
    service.restore_redis({})

    cold = service.another_worker(drain=False)
    for worker in (service, cold):
        answers = [worker.choose(user_id="u0"), worker.choose("done")]
        assert [(each["variant"], each["reason"], each["counted"]) for each in answers] == [
            ("a", "fallback", False),
            ("b", "fallback", False),
        ]
        assert reward_status(worker, decisions[40]) == 503
        assert worker.send("POST", "/choose", {"experiment": "ghost"}).status_code == 404
        assert worker.send("GET", "/readyz").status_code == 503
    assert not service.audit().ok

    service.drain()
    assert [each["decision_id"] for each in cold.choose_many(300, users="u")] == [
        each["decision_id"] for each in decisions
    ]
    assert service.reward_many([decisions[0], decisions[40], answers[0]]) == [
        "duplicate",
        "counted",
        "ignored",
    ]
    assert service.audit().ok
    service.assert_stores_agree()


def test_a_redis_behind_sql_never_makes_sql_count_twice(service):
    service.create()
    early = service.choose_many(10, users="early")
    backup = service.redis_contents()  # with events that SQL is about to take
    first = service.choose(user_id="u")
    service.reward_many([first, early[0]])
    service.create("newer")
    service.drain()
    service.restore_redis(backup)

    # Before the writer notices, Redis enrols the user again and counts a reward again.
    second = service.choose(user_id="u")
    assert (second["counted"], service.reward_many([second, early[0]])) == (True, ["counted"] * 2)
    newcomer = service.choose(user_id="newcomer")
    assert service.choose("newer")["reason"] == "fallback"

    assert (service.report()["trials"], sum(service.column("successes"))) == (12, 2)
    assert service.choose(user_id="u")["decision_id"] == first["decision_id"]
    assert service.reward(newcomer) == "counted"
    assert service.choose("newer")["counted"]
    assert sorted(row.source for row in service.sql("SELECT source FROM set_aside")) == ["rewards", "trials"]
    assert service.audit().ok


def test_a_reward_whose_trial_was_lost_is_set_aside(service):
    service.create()
    service.drain()
    backup = service.redis_contents()
    lost = service.choose()
    service.restore_redis(backup)
    service.reward(lost)
    assert (service.report()["trials"], sum(service.column("successes"))) == (0, 0)
    assert "Set aside" in service.audit().warnings[-1]
    assert service.audit().faults == []
    assert service.redis_counts().total.sum() == 0


def test_redis_emptied_during_a_load_is_loaded_again(service, monkeypatch):
    service.create()
    service.choose_many(50, users="u")
    service.drain()
    service.restore_redis({})
    command, users = (
        service.store.command,
        keys.of_experiment(service.parts.reports.experiment("test").id).users,
    )

    def lose_everything_once(*words):
        if words[0] == "EVALSHA" and users in words and len(words) > 100:
            monkeypatch.undo()
            service.restore_redis({})
        return command(*words)

    monkeypatch.setattr(service.store, "command", lose_everything_once)
    service.drain()
    assert service.choose()["reason"] == "fallback"
    service.drain()
    assert service.redis_counts().trials.sum() == 50


@pytest.mark.parametrize(
    ("call", "after"),
    [
        (("POST", "", {"name": "new", "variants": ["a", "b"]}), ("new", "policy")),
        (("PATCH", "/test", {"state": "paused"}), ("test", "paused")),
        (("PATCH", "/test", {"window_seconds": 5}), ("test", "policy")),
        (("DELETE", "/test", None), ("test", None)),
    ],
    ids=["create", "pause", "redefine", "delete"],
)
def test_sql_wins_after_a_crash_between_the_halves_of_a_change(service, monkeypatch, call, after):
    service.create()
    before = service.sql("SELECT * FROM experiments")

    def publish(*_):
        if service.sql("SELECT * FROM experiments") != before:
            raise Unavailable("gone")

    monkeypatch.setattr(service.parts.shards, "publish", publish)
    response = service.send(call[0], f"/admin/experiments{call[1]}", call[2])
    assert (response.status_code, "saved" in response.json["detail"]) == (503, True)
    service.drain()
    assert service.send("POST", "/choose", {"experiment": after[0]}).json.get("reason") == after[1]
    assert service.audit().ok


def test_events_that_cannot_be_stored_are_set_aside_and_the_rest_go_in(service):
    service.create()
    if service.database.engine.name == "sqlite":
        service.sql(
            "CREATE TRIGGER no BEFORE INSERT ON trials WHEN NEW.user_id = 'u7'"
            " BEGIN SELECT RAISE(ABORT, 'no'); END"
        )
    else:
        service.sql("ALTER TABLE trials ADD CHECK (user_id <> 'u7')")
    service.choose_many(20, users="u")
    service.store.command(
        "XADD", keys.of_shard(service.parts.reports.experiment("test").shard).events, "*", "junk", 1
    )
    assert service.report()["trials"] == service.redis_counts().trials.sum() == 19
    rows = service.sql("SELECT source, user_id, reason, event FROM set_aside ORDER BY source")
    assert [row[:2] for row in rows] == [("stream", None), ("trials", "u7")]
    assert "u7" not in rows[1].reason + rows[1].event
    assert "whicharm_set_aside 2.0" in service.send("GET", "/metrics").text
    service.ok("POST", "/admin/erasures", {"user_id": "u7"})
    assert service.sql("SELECT * FROM set_aside WHERE user_id IS NOT NULL") == []


def test_the_audit_counts_undrained_events_without_storing_them_and_finds_any_difference(service):
    service.create()
    service.reward_many(service.choose_many(40, users="u")[:4])
    assert service.audit().ok
    assert service.sql("SELECT * FROM trials") == []
    experiment = service.parts.reports.experiment("test")
    service.store.command("DEL", keys.of_experiment(experiment.id).users)
    assert service.audit().faults == ["test: sticky users differ; Redis has 0 and SQL 40."]
    service.parts.shards.rebuild(experiment.shard)
    assert service.audit().ok


def test_archiving_and_deleting_free_redis_and_sql(service, monkeypatch):
    monkeypatch.setattr(experiments, "_ROWS_AT_ONCE", 150)
    service.create()
    for batch in range(5):
        service.reward_many(service.choose_many(100, users=f"{batch}-")[:10])
        service.clock.advance(1)
    own = set(keys.of_experiment(service.parts.reports.experiment("test").id))
    assert own & service.redis_contents().keys()
    service.patch(state="archived")
    assert not own & service.redis_contents().keys()
    service.restore_redis({})
    assert service.report()["trials"] == 500
    assert not own & service.redis_contents().keys()
    assert service.send("DELETE", "/admin/experiments/test").status_code == 204
    of_experiments = [table for table in tables.metadata.sorted_tables if "experiment_id" in table.c]
    assert [table.name for table in of_experiments if service.sql(f"SELECT * FROM {table.name}")] == [
        "changes"
    ]
    left = service.redis_contents().keys() - {keys.of_shard(LINK_SHARD).stamps}
    assert all(key.endswith((b":status", b":events", b":deleted", b":receipts")) for key in left)


def test_an_erasure_reaches_undrained_events_and_survives_a_rebuild_and_an_old_backup(service):
    for name in ("test", "other", "old"):
        service.create(name)
    service.choose("old", user_id=42)
    service.patch("old", state="archived")
    decisions = [service.choose(name, user_id=user) for name in ("test", "other") for user in (42, "stays")]
    service.reward(decisions[0])
    backup = service.redis_contents()
    service.ok("POST", "/admin/erasures", {"user_id": "42"})
    for contents in (None, {}, backup):
        if contents is not None:
            service.restore_redis(contents)
        assert {row["user_id"] for name in ("test", "other", "old") for row in service.history(name)} == {
            None,
            "stays",
        }
        assert service.send("GET", "/admin/experiments/test/users/42").status_code == 404
        assert service.reward(experiment="other", user_id=42) == "not_enrolled"
        assert (service.report()["trials"], sum(service.column("successes"))) == (2, 1)
    assert service.choose(user_id=42)["counted"]
    assert service.audit().ok


def test_a_creation_that_a_full_redis_refuses_does_not_stop_the_drain(service, monkeypatch):
    service.create()
    service.choose_many(100)
    twin = name_in_shard(shard_of_name("test"))
    monkeypatch.setattr(service.parts.shards, "publish", lambda *_: None)
    service.create(twin)
    service.store.on_each_primary(lambda server: server.config_set("maxmemory", 1))
    try:
        assert service.report()["trials"] == 100
    finally:
        service.store.on_each_primary(lambda server: server.config_set("maxmemory", 0))
    service.drain()
    assert service.choose(twin)["counted"]
