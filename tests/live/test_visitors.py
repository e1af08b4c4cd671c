"""One person, one trial: linked devices, and deferred decisions."""

from collections import Counter
from random import Random

import pytest

from tests.history.plain_sums import assert_sums_are_of_the_rows
from tests.support.service import name_in_shard
from tests.support.traffic import play
from whicharm.admin import erasure
from whicharm.history import progress, visitors
from whicharm.live import keys
from whicharm.live.store import Unavailable
from whicharm.writer.jobs import sweep


def identify(service, user_id, anonymous_id):
    return service.ok("POST", "/identify", {"user_id": user_id, "anonymous_id": anonymous_id})["status"]


def expose(service, *decisions):
    requests = [{"decision_id": each["decision_id"]} for each in decisions]
    return [each["status"] for each in service.ok("POST", "/expose/batch", {"requests": requests})["results"]]


def rebuild(service):
    service.drain()
    service.restore_redis({})
    service.drain()


def served(service, name="test", **ids):
    decision = service.choose(name, **ids)
    return decision["reason"], decision["decision_id"]


def erase(service, user_id):
    return service.send("POST", "/admin/erasures", {"user_id": user_id}).status_code


def stored_texts(service):
    return {
        value
        for rows in service.sql_contents().values()
        for row in rows
        for value in row.values()
        if isinstance(value, str)
    }


@pytest.mark.storage
@pytest.mark.parametrize("link", ["choose", "reward", "identify"])
def test_a_visitor_keeps_their_trial_across_a_sign_in_and_a_second_account_gets_its_own(service, link):
    service.create(metrics=["other"])
    first = service.choose(anonymous_id="device")["decision_id"]
    both = {"user_id": "account", "anonymous_id": "device"}
    if link == "choose":
        assert served(service, **both) == ("sticky", first)
    elif link == "reward":
        assert service.reward(metric="other", **both) == "counted"
    else:
        assert [identify(service, **both) for _ in range(2)] == ["linked"] * 2
    for _ in range(2):
        assert served(service, user_id="account") == served(service, user_id="device") == ("sticky", first)
        assert served(service, user_id="account", anonymous_id="phone") == ("sticky", first)
        identify(service, "sibling", "device")
        assert service.reward(experiment="test", user_id="sibling", anonymous_id="device") == "not_enrolled"
        assert (
            service.ok("POST", "/reward", {"metric": "other", "user_id": "sibling", "anonymous_id": "phone"})[
                "results"
            ]
            == []
        )
        rebuild(service)
    assert service.reward(experiment="test", anonymous_id="phone") == "counted"
    assert service.ok("GET", "/admin/experiments/test/users/phone")["decision_id"] == first
    assert served(service, user_id="sibling", anonymous_id="device")[0] == "policy"
    assert served(service, anonymous_id="device") == ("sticky", first)
    assert sorted(row["user_id"] for row in service.history()) == ["account", "sibling"]
    assert service.audit().faults == []


def test_if_both_have_trials_the_accounts_is_served_and_rewarded(service):
    service.create()
    account, device = served(service, user_id="account")[1], served(service, anonymous_id="device")[1]
    both = {"user_id": "account", "anonymous_id": "device"}
    assert (served(service, **both), service.reward(experiment="test", **both)) == (
        ("sticky", account),
        "counted",
    )
    rebuild(service)
    assert served(service, anonymous_id="device") == ("sticky", device)
    assert served(service, user_id="another", anonymous_id="device")[0] == "policy"
    assert [row["decision_id"] for row in service.history() if row["reward"]] == [account]
    assert erase(service, "account") == 200
    assert not {"account", "device"} & stored_texts(service)


def test_a_placeholder_is_never_linked(service):
    service.create()
    ids = {served(service, user_id="undefined", anonymous_id=f"d{number}")[1] for number in range(3)}
    ids |= {served(service, user_id=f"u{number}", anonymous_id="null")[1] for number in range(3)}
    assert (len(ids), identify(service, "None", "d1"), identify(service, "u1", "null")) == (
        6,
        "ignored",
        "ignored",
    )
    assert served(service, user_id="undefined", anonymous_id="null")[0] == "excluded"
    service.drain()
    assert service.sql("SELECT * FROM links") == []


@pytest.mark.storage
@pytest.mark.parametrize("erased", ["account", "laptop", "phone"])
def test_erasure_follows_the_links_into_every_experiment_also_when_it_is_retried(
    service, erased, monkeypatch
):
    def fail_once(*_):
        monkeypatch.undo()
        raise Unavailable("down")

    names = [f"test{number}" for number in range(4)]
    for name in names:
        service.create(name)
    service.choose(names[0], user_id="account", anonymous_id="laptop")
    service.choose(names[1], user_id="account", anonymous_id="phone", defer=True)
    service.choose(names[2], anonymous_id="laptop")
    waiting = service.choose(names[3], anonymous_id="phone", defer=True)
    service.choose(names[0], user_id="sibling", anonymous_id="laptop")
    last = max(service.parts.reports.experiment(name).shard for name in names)
    monkeypatch.setattr(service.parts.shards.live[last], "erase", fail_once)
    assert [erase(service, erased), erase(service, erased)] == [503, 200]
    assert {"account", "laptop", "phone", "sibling"} & stored_texts(service) == {"sibling"}
    assert (expose(service, waiting), service.audit().faults) == (["ignored"], [])
    assert {
        served(service, name, user_id=each)[0] for name in names for each in ("account", "laptop", "phone")
    } == {"policy"}


@pytest.mark.storage
@pytest.mark.parametrize("user_id", [None, "u"])
def test_a_deferred_decision_is_a_trial_once_it_is_exposed_as_it_was_drawn(service, user_id):
    service.create(window_seconds=100)
    drawn = service.choose(user_id=user_id, defer=True)
    assert (drawn["reason"], drawn["counted"], service.report()["trials"]) == ("deferred", False, 0)
    assert service.reward(experiment="test", user_id="u") == "not_enrolled"
    play(service, {"a": 0.1, "b": 0.9}, 300)
    service.clock.advance(60)
    rebuild(service)
    if user_id:
        assert service.choose(user_id=user_id, defer=True) == drawn
    assert expose(service, drawn, drawn) == ["counted", "duplicate"]
    rebuild(service)
    assert (expose(service, drawn), service.reward(drawn)) == (["duplicate"], "counted")
    (row,) = (row for row in service.history() if row["decision_id"] == drawn["decision_id"])
    assert (row["decided_at"], row["user_id"], row["reward"]) == ("2027-01-15T08:00:00Z", user_id, 1)
    assert (row["probability"], row["allocation"]) == (0.5, {"a": 0.5, "b": 0.5})
    if user_id:
        assert served(service, user_id=user_id, defer=True) == ("sticky", drawn["decision_id"])
    service.assert_stores_agree()
    assert service.audit().faults == []


def test_draws_without_a_user_store_nothing_of_their_own(service):
    service.create()
    service.choose(defer=True)
    service.drain()
    sizes = (
        service.on_each_key(lambda server, key: server.type(key)),
        {table: len(rows) for table, rows in service.sql_contents().items()},
    )
    service.choose(defer=True)
    service.drain()
    assert sizes == (
        service.on_each_key(lambda server, key: server.type(key)),
        {table: len(rows) for table, rows in service.sql_contents().items()},
    )


def test_what_cannot_be_exposed_says_why(service):
    service.create(window_seconds=100, policy="uniform")
    drawn = service.choose_many(20, users="u", defer=True)
    a, b = (next(each for each in drawn if each["variant"] == variant) for variant in "ab")
    assert expose(service, service.choose(), service.choose(force="a")) == ["duplicate", "ignored"]
    service.patch(state="paused")
    assert (expose(service, a), service.reward(a)) == (["ignored"], "ignored")
    service.patch(state="running", variants=[{"name": "b", "enabled": False}])
    assert (expose(service, b), served(service, user_id=f"u{drawn.index(b)}")[0]) == (
        ["ignored"],
        "unavailable",
    )
    service.clock.advance(101)
    assert (expose(service, a), service.reward(a)) == (["late"], "late")
    assert served(service, user_id=f"u{drawn.index(a)}", defer=True)[1] != a["decision_id"]
    service.choose_many(10)
    assert (service.report()["trials"], service.audit().faults) == (11, [])
    assert len(service.sql("SELECT * FROM draws")) == 1
    assert service.sql("SELECT * FROM set_aside") == []


def test_a_plain_choose_exposes_only_a_variant_that_it_may_serve(service):
    service.create()
    drawn = service.choose(user_id="u", defer=True)
    other = "a" if drawn["variant"] == "b" else "b"
    assert served(service, user_id="u", eligible=[other])[0] == "unavailable"
    assert service.choose(user_id="u", eligible=["a", "b"]) == drawn | {"reason": "policy", "counted": True}
    assert service.report()["trials"] == 1


def test_health_notices_uneven_exposure_and_exposure_by_reward(service):
    for name in ("uneven", "forgotten"):
        service.create(name, policy="uniform")
    drawn = service.choose_many(1000, "uneven", defer=True)
    expose(service, *(each for place, each in enumerate(drawn) if each["variant"] == "a" or place % 2))
    assert service.failing_checks("uneven") == ["allocation_match"]
    message = service.report("uneven")["recommendation"]["message"]
    assert "“b” has" in message and "exposed less often" in message
    assert set(service.reward_many(service.choose_many(100, "forgotten", defer=True)[:20])) == {"counted"}
    assert (service.failing_checks("forgotten"), service.report("forgotten")["trials"]) == (
        ["exposed_by_reward"],
        20,
    )


def test_disabling_a_variant_with_draws_outstanding_raises_no_alarm(service):
    service.create(variants=["a", "b", "c"], policy="uniform")
    drawn = service.choose_many(1000, defer=True)
    service.patch(variants=[{"name": "c", "enabled": False}])
    assert Counter(expose(service, *drawn)).keys() == {"counted", "ignored"}
    assert service.failing_checks() == []


def test_late_exposures_give_the_same_verdict_and_never_restart_a_shorter_metrics_test(service, monkeypatch):
    service.create(policy="uniform", window_seconds=100, metrics=[{"name": "error", "window_seconds": 1}])
    drawn = service.choose_many(600, defer=True)
    play(service, {"a": 0.1, "b": 0.5}, 600)
    service.clock.advance(50)
    service.drain()
    monkeypatch.delattr(progress, "rewind")
    expose(service, *drawn)
    service.reward_many([each for each in drawn if each["variant"] == "b"][::2])
    assert service.report()["metrics"][0]["matured_trials"] == 1200
    service.clock.advance(2)
    service.drain()
    assert_sums_are_of_the_rows(service, "test")
    assert service.sql("SELECT SUM(expired) FROM metric_totals") == [(1200,)]
    service.clock.advance(51)
    verdict = service.report()["verdict"]
    assert (verdict["winner"], verdict["matured_trials"]) == ("b", 1200)


def test_a_draw_whose_user_got_a_trial_while_redis_had_lost_it_is_not_counted(service):
    service.create()
    before = service.redis_contents()
    drawn = service.choose(user_id="u", defer=True)
    service.drain()
    service.restore_redis(before)
    trial = service.choose(user_id="u")
    service.drain()
    assert (expose(service, drawn), served(service, user_id="u")) == (
        ["ignored"],
        ("sticky", trial["decision_id"]),
    )
    assert (service.report()["trials"], service.audit().faults) == (1, [])
    assert service.sql("SELECT * FROM draws") == service.sql("SELECT * FROM set_aside") == []


@pytest.mark.parametrize("loss", ["redis", "restore"])
@pytest.mark.parametrize(
    "fields", [{}, {"kind": "duel"}, {"policy": "tsallis_inf"}], ids=["rates", "duel", "tsallis"]
)
def test_an_exposure_whose_draw_was_lost_counts_once_and_causes_no_reload(service, loss, fields):
    service.create(variants=["a", "b", "c"], window_seconds=100, **fields)
    backup = service.sql_contents()
    lost = service.choose_many(30, defer=True)
    if loss == "redis":
        service.restore_redis({})
    else:
        service.drain()
        service.restore_sql(backup)
    service.drain()
    for status in ("counted", "duplicate", "duplicate"):
        assert set(expose(service, *lost)) == {status}
        service.parts.shards.step(service.parts.reports.experiment("test").shard)
        assert service.choose(user_id="u")["reason"] in ("policy", "sticky")
    assert service.reward(lost[0], **({"tie": True} if "kind" in fields else {})) == "counted"
    rebuild(service)
    assert set(expose(service, *lost)) == {"duplicate"}
    service.clock.advance(101)
    rows = [row for row in service.history() if row["user_id"] is None]
    assert {row["decision_id"]: row["variant"] for row in rows} == {
        each["decision_id"]: each["variant"] for each in lost
    }
    assert all(row["allocation"] == {row["variant"]: 1} for row in rows)
    assert (service.report()["trials"], service.audit().faults, service.failing_checks()) == (31, [], [])
    assert service.sql("SELECT * FROM set_aside") == []


@pytest.mark.storage
@pytest.mark.parametrize("state", ["running", "paused", "concluded", "archived"])
def test_expired_draws_are_swept_with_their_ids_and_contexts_without_any_traffic(service, state, monkeypatch):
    monkeypatch.setattr(sweep, "_DECISIONS_AT_ONCE", 7)
    service.create(features=["plan"])
    old = [
        service.choose(user_id=f"old{n}", anonymous_id=f"phone{n}", defer=True, context={"plan": "old plan"})
        for n in range(10)
    ]
    service.clock.advance(6 * 86_400)
    service.choose(user_id="new", defer=True, context={"plan": "new plan"})
    expose(service, old[0])
    service.patch(state=state, **({"winner": "a"} if state == "concluded" else {}))
    service.clock.advance(86_401)
    for _ in range(4):
        service.drain()
        service.clock.advance(0.01)
    assert service.sql("SELECT user_id FROM draws") == [("new",)]
    assert sorted(service.sql("SELECT context FROM contexts")) == [
        ('{"plan":"new plan"}',),
        ('{"plan":"old plan"}',),
    ]
    assert service.audit().faults == []
    service.clock.advance(6 * 86_400)
    assert ([row["user_id"] for row in service.history()], service.sql("SELECT * FROM draws")) == (
        ["old0"],
        [],
    )
    assert not [key for key in service.redis_contents() if b"draw" in key]
    service.clock.advance(6)
    service.drain()
    assert service.sql("SELECT sweep_at_ms FROM progress") == [(None,)]


@pytest.mark.storage
def test_an_account_with_many_devices_is_erased_in_steps(service, monkeypatch):
    monkeypatch.setattr(erasure, "_ROWS_AT_ONCE", 40)
    names = [name_in_shard(3, prefix) for prefix in "xy"] + [name_in_shard(9)]
    devices = [f"device{n}" for n in range(100)]
    for name in names:
        service.create(name, features=["plan"])
        service.choose(name, user_id="other", context={"plan": "kept"})
        requests = [
            {"experiment": name, "user_id": "account", "anonymous_id": each, "context": {"plan": "secret"}}
            for each in devices
        ]
        service.ok("POST", "/choose/batch", {"requests": requests})
    trips = service.watch_round_trips(monkeypatch)
    assert erase(service, "device7") == 200
    assert trips.count(["erase"]) == 6 + 3  # 101 ids, by 20 and by 40
    assert not {"account", *devices, '{"plan":"secret"}'} & stored_texts(service)
    assert {"other", '{"plan":"kept"}'} <= stored_texts(service)
    assert service.audit().faults == []


def test_deferring_takes_one_round_trip(service, monkeypatch):
    service.create()
    service.choose_many(1000)
    service.choose()
    trips = service.watch_round_trips(monkeypatch)
    service.choose(user_id="u", defer=True)
    assert trips == [["choose"]]


@pytest.mark.storage
@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_calls_keeps_one_trial_a_person_and_the_stores_in_step(service, seed, monkeypatch):
    """Each of 12 people has an account and two devices, and is linked before a device is used alone."""
    monkeypatch.setattr(visitors, "PAGE_TRIALS", 3)
    service.create(window_seconds=30)
    random, trials, drawn, counted = Random(seed), {}, [], 0
    for step in range(250):
        service.clock.advance(random.choice([0.01, 1]))
        person, act = random.randrange(12), random.random()
        both = {"user_id": f"u{person}", "anonymous_id": f"d{person}-{random.randrange(2)}"}
        if act < 0.6:
            decision = service.choose(**both, defer=random.random() < 0.85)
            if decision["reason"] == "deferred":
                drawn.append((person, decision))
                assert person not in trials
            else:
                assert (decision["reason"] == "policy") == (person not in trials)
                assert trials.setdefault(person, decision["decision_id"]) == decision["decision_id"]
                counted += decision["counted"]
            assert (
                served(service, anonymous_id=both["anonymous_id"], defer=True)[1] == decision["decision_id"]
            )
        elif act < 0.7 and drawn:
            person, decision = random.choice(drawn)
            if expose(service, decision) == ["counted"]:
                assert person not in trials
                trials[person], counted = decision["decision_id"], counted + 1
        elif act < 0.8:
            assert (service.reward(experiment="test", **both) == "not_enrolled") == (person not in trials)
        elif act < 0.9:
            identify(service, **both)
        elif act < 0.96:
            erase(service, both["user_id"])
            trials.pop(person, None)
        if step % 40 == 39:
            assert service.audit().faults == []
            rebuild(service)
    rows = service.history()
    assert len(rows) == counted
    assert {row["user_id"]: row["decision_id"] for row in rows if row["user_id"]} == {
        f"u{person}": trial for person, trial in trials.items()
    }
    assert (service.audit().faults, service.sql("SELECT * FROM set_aside")) == ([], [])


@pytest.mark.parametrize("seed", range(3))
def test_shared_and_swapped_ids_leave_the_stores_in_step_and_survive_a_rebuild(service, seed):
    service.create(window_seconds=20, traffic=0.9)
    random, ids, drawn = Random(seed), [f"id{number}" for number in range(40)], []
    for step in range(300):
        service.clock.advance(0.3)
        one, other = random.choices(ids, k=2)
        if (act := random.random()) < 0.6:
            drawn.append(
                service.choose(user_id=one, anonymous_id=random.choice([other, None]), defer=act < 0.52)
            )
        elif act < 0.7:
            expose(service, *drawn[-3:-2])
        elif act < 0.85:
            identify(service, one, other)
        else:
            erase(service, one)
        if step % 50 == 49:
            service.drain()  # which sweeps expired draws
            assert service.audit().faults == []
            before = service.parts.shards.live[(experiment := service.parts.reports.experiment("test")).shard]
            own = keys.of_experiment(experiment.id)
            held = (
                [service.store.command("HGETALL", key) for key in (own.users, own.draws)],
                before.counts(experiment).visitors,
            )
            rebuild(service)
            assert held == (
                [service.store.command("HGETALL", key) for key in (own.users, own.draws)],
                before.counts(experiment).visitors,
            )
    assert service.sql("SELECT * FROM set_aside") == []


def test_a_deferred_decision_that_waits_fixes_what_a_trial_would(service):
    service.create(segments=["x", "y"])
    decision = service.choose(user_id="u", segment="y", defer=True)
    for patch in ({"segments": ["x"]}, {"variants": [{"name": "a", "payload": 1}]}):
        assert service.send("PATCH", "/admin/experiments/test", patch).json["code"] == "has_trials"
    assert service.reward(decision) == "counted"
