"""Redis, SQL and the cohorts hold the same sums, in the user's units, whatever a metric is and becomes."""

from collections import Counter
from random import Random

import numpy as np
import pytest

from whicharm.admin import changes, narrowing
from whicharm.history import progress, rewards, totals
from whicharm.history.cohorts import read_cohorts
from whicharm.live import keys, loading
from whicharm.model.clock import to_datetime
from whicharm.stats.sums import Extremes
from whicharm.writer import amending, shards


def stored(service):
    """Returns the main metric's totals and cohorts, once it has checked that Redis agrees."""
    service.drain()
    experiment = service.parts.reports.experiment("test")
    assert service.parts.shards.live[experiment.shard].loads() == {}  # or the audit would skip it
    assert service.audit().faults == []
    assert service.sql("SELECT * FROM set_aside") == []
    with service.database.reading() as connection:
        state = progress.read(connection, experiment)
        (cohorts,) = read_cohorts(connection, experiment, state, service.clock(), 1)
        return totals.read(connection, experiment), cohorts


def sums(counts):
    return [each.sum() for each in counts]


def moment(time_ms):
    return to_datetime(time_ms).isoformat()


def lose_redis(service):
    service.drain()
    service.restore_redis({})
    service.drain()


@pytest.mark.parametrize(
    ("reward_range", "amounts"),
    [([0, 1e-9], [1e-10, 3e-10]), ([-1e9, 1e9], [4.9, 5.1]), ([-1e15, 1e15], [-1e15, 3e14])],
)
def test_tiny_and_huge_amounts_keep_their_digits(service, reward_range, amounts):
    service.create(reward_range=reward_range)
    for amount in amounts * 5:
        service.reward(service.choose(), reward=amount)
    expected = pytest.approx(
        [10, 10, 5 * sum(amounts), 5 * np.dot(amounts, amounts), 0, 0, 0], rel=1e-14, abs=0
    )
    assert sums(service.redis_counts()) == expected
    lose_redis(service)
    assert sums(service.redis_counts()) == sums(stored(service)[0].counts) == expected
    assert stored(service)[0].extremes == (min(0, *amounts), max(amounts))

    counts_key = keys.of_experiment(service.parts.reports.experiment("test").id).counts
    service.store.command("HSET", counts_key, b"S\0\0\0", 0, "highest", 0)
    assert [fault.split(" differ")[0] for fault in service.audit().faults] == [
        "test: sums of rewards",
        "test: best rewards",
    ]


@pytest.mark.storage
@pytest.mark.parametrize(
    ("aggregate", "direction"), [("first", "lower"), ("sum", "higher"), ("mean", "lower")]
)
def test_the_sums_are_those_of_the_rewards_that_count(service, monkeypatch, aggregate, direction):
    """Rewards come late, delivered and again, amid recounts and a reload."""
    monkeypatch.setattr(shards, "SLICE_SECONDS", 0)
    monkeypatch.setattr(rewards, "_PAGE_REWARDS", 7)
    monkeypatch.setattr(changes.Admin, "_finish_jobs", lambda *_: None)
    random, missing, met = Random(aggregate + direction), 0 if aggregate == "mean" else 2, Counter()
    rules = {"window_seconds": 10, "delivery_seconds": 20, "reward_range": [0, 10]}
    fields = {"aggregate": aggregate, "direction": direction, "clip_rewards": True, "policy": "uniform"}
    service.create(**rules, **fields, missing_reward=missing)
    trials = []  # each one's decision, time, and rewards by event id as (amount, age, age when it occurred)

    def counts(reward):
        _, age, occurred = reward
        window = rules["window_seconds"]
        return age <= window or (occurred <= window and age <= window + rules["delivery_seconds"])

    def play(count):
        trials.extend((each, service.clock(), {}) for each in service.choose_many(2))
        for decision, at_ms, own in random.choices(trials[-10:], k=count):
            event_id = random.choice([None, 1, 2][aggregate == "sum" :]) if aggregate != "first" else None
            age, occurred = (service.clock() - at_ms) / 1000, random.choice([None, 3, 12])
            reward = random.choice([-7, 0, 2, 4.5, 25]), age, age if occurred is None else occurred
            body = {"decision_id": decision["decision_id"], "reward": reward[0], "event_id": event_id}
            body["occurred_at"] = occurred and moment(at_ms + 1000 * occurred)
            if (status := service.send("POST", "/reward", body).json["status"]) == 503:
                continue
            if event_id in own and counts(own[event_id]):
                final_age = rules["window_seconds"] + rules["delivery_seconds"]
                assert status == ("duplicate" if age < 2 * final_age else "late")
                continue
            assert status == ("counted" if counts(reward) else "late")
            met[status, event_id in own] += 1
            if counts(reward) or event_id not in own:
                own[event_id] = reward

    def check():
        (low, high), sign = rules["reward_range"], 1 if direction == "higher" else -1
        amounts = [[each[0] for each in own.values() if counts(each)] for _, _, own in trials]
        parts = [np.clip(own if aggregate == "mean" else [sum(own)], low, high) for own in amounts if own]
        x = np.array([sign * (each - missing).sum() for each in parts])
        e = np.array([len(each) * (aggregate == "mean") for each in parts])
        found, cohorts = stored(service)
        assert sums(found.counts) == pytest.approx(
            [len(trials), len(x), x.sum(), x @ x, e.sum(), e @ x, e @ e]
        )
        assert sums(cohorts.totals()) == pytest.approx([len(trials), x.sum(), x @ x])
        late = [each for _, _, own in trials for each in own.values() if not counts(each)]
        assert found.late_rewards.sum() == len(late)
        assert cohorts.late_delays.sum() == sum(each[0] != missing or aggregate == "mean" for each in late)
        excess = sign * (np.concatenate(parts) - missing)
        assert found.extremes.lowest <= excess.min() and excess.max() <= found.extremes.highest
        successes = (excess - min(sign * (low - missing), sign * (high - missing))).sum() / (high - low)
        assert service.sql("SELECT SUM(successes) FROM totals") == [(pytest.approx(successes),)]

    for change in ({"reward_range": [-5, 20]}, {"delivery_seconds": 40}, {"window_seconds": 15}):
        for _ in range(5):
            play(2)
            service.clock.advance(13)
            play(4)
            if random.random() < 0.4:
                service.drain()
        service.patch(**change)
        rules |= change
        for _ in range(3):
            play(4)
            service.parts.writer.round()
        check()
        if "delivery_seconds" in change:
            lose_redis(service)
    assert met["late", False] and met["counted", True]  # which replaced a late one


@pytest.mark.storage
def test_a_mean_caps_each_event_and_needs_ids_only_for_several(service):
    further = {"name": "load", "aggregate": "mean", "reward_range": [0, 10], "window_seconds": 60}
    service.create(
        aggregate="mean", reward_range=[0, 100], clip_rewards=True, window_seconds=60, metrics=[further]
    )
    several, one, none = service.choose_many(3)
    assert stored(service)[0].extremes == (np.inf, -np.inf)
    for number, amount in enumerate([80, 90, 250]):
        assert service.reward(several, reward=amount, event_id=number) == "counted"
    assert service.reward(one, reward=30) == service.reward(one, reward=4, metric="load") == "counted"
    refused = {"decision_id": one["decision_id"], "reward": 11, "metric": "load", "event_id": 1}
    assert service.send("POST", "/reward", refused).status_code == 422
    lose_redis(service)
    again = service.ok("POST", "/reward", {"decision_id": one["decision_id"], "reward": 50})
    assert again["status"] == "duplicate" and "`event_id`" in again["message"]
    found, _ = stored(service)
    assert sums(found.counts) == [3, 2, 300, 270**2 + 30**2, 4, 3 * 270 + 30, 10]
    assert (found.extremes, found.capped.sum()) == ((30, 100), 1)

    service.clock.advance(121)
    rows = {row["decision_id"]: row for row in service.history(format="csv")}
    columns = "reward", "value", "events", "value:load", "events:load"
    assert [[rows[each["decision_id"]][name] for name in columns] for each in (several, one, none)] == [
        ["140.0", "90.0", "3", "", "0"],
        ["30.0", "30.0", "1", "4.0", "1"],
        ["", "", "0", "", "0"],
    ]
    service.reward(service.choose(), reward=1)
    sums_key = keys.of_experiment(service.parts.reports.experiment("test").id).sums
    assert service.store.command("HLEN", sums_key) == 2  # the old trials' sums went with their marks


@pytest.mark.storage
def test_a_nightly_reward_counts_if_it_occurred_inside_the_window(service):
    service.create(window_seconds=100, delivery_seconds=1000)
    inside, outside, unsaid, overdue, early = service.choose_many(5)
    exposed, unexposed = service.choose_many(2, defer=True, users="u")
    service.ok("POST", "/expose", {"decision_id": exposed["decision_id"]})
    closes_ms = service.clock() + 100_000
    assert service.reward(early, occurred_at="9999-12-31T23:59:59-23:00") == "counted"
    service.clock.advance(1100)
    assert not any(row["matured"] for row in service.history())
    service.drain()
    assert service.sql("SELECT * FROM draws") == []
    assert service.reward_many([inside, inside, exposed, unexposed], occurred_at=moment(closes_ms)) == [
        "counted",
        "duplicate",
        "counted",
        "late",
    ]
    assert service.reward(outside, occurred_at=moment(closes_ms + 1)) == "late"
    late = service.ok("POST", "/reward", {"decision_id": unsaid["decision_id"]})
    assert late["status"] == "late" and "`occurred_at`" in late["message"]
    service.clock.advance(1)
    assert service.reward(overdue, occurred_at=moment(closes_ms)) == "late"

    def told():
        rows = {row["decision_id"]: row for row in service.history()}
        return [rows[each["decision_id"]] for each in (inside, outside, unsaid, overdue)]

    assert [row["value"] for row in told()] == [1, 0, 0, 0]
    assert told()[0]["occurred_at"] == moment(closes_ms).replace("+00:00", "Z")
    assert service.sql(f"SELECT count(*) FROM rewards WHERE occurred_at_ms = {closes_ms}") == [(3,)]
    service.patch(delivery_seconds=2000)
    assert service.reward_many([overdue, unsaid], occurred_at=moment(closes_ms)) == ["duplicate", "counted"]
    assert [(row["reward"], row["late_reward"]) for row in told()] == [
        (1, None),
        (None, 1),
        (1, None),
        (1, None),
    ]
    assert stored(service)[0].late.sum() == 1


@pytest.mark.parametrize(
    ("aggregate", "change", "clause"),
    [
        ("first", {"reward_range": [-10, 500]}, "a counted reward of 640 lies outside it"),
        ("mean", {"reward_range": [-10, 500]}, "a counted reward of 640 lies outside it"),
        ("sum", {"reward_range": [-10, 650]}, "a trial's counted sum of 700 lies outside it"),
        ("first", {"reward_range": [-1, 1000]}, "a counted reward of -30 lies outside it"),
        ("first", {"window_seconds": 49}, "a counted reward that came 50 seconds after its trial"),
        ("first", {"reward_range": [-10, 640], "window_seconds": 50}, None),
        ("mean", {"reward_range": [-10, 640]}, None),
        ("sum", {"reward_range": [-10, 700]}, None),
        ("sum", {"reward_range": [-10, 1e9]}, None),
    ],
)
def test_a_change_that_every_counted_reward_fits_needs_no_recount(
    service, monkeypatch, aggregate, change, clause
):
    service.create(aggregate=aggregate, reward_range=[-10, 1000], clip_rewards=True, window_seconds=100)
    large, capped, late = service.choose_many(3)
    service.clock.advance(50)
    for number, (decision, amount) in enumerate([(large, 640), (large, 60), (capped, -30)]):
        service.reward(decision, reward=amount, event_id=number)
    service.clock.advance(60)
    assert service.reward(late, reward=900, event_id=0) == "late"
    before, _ = stored(service)
    monkeypatch.setattr(progress, "write_recount", lambda *_: pytest.fail("It was recounted"))
    reply = service.send("PATCH", "/admin/experiments/test", change)
    assert reply.status_code == (409 if clause else 200) and (clause or "") in reply.text
    after, _ = stored(service)
    assert (sums(after.counts), after.extremes) == (sums(before.counts), before.extremes)


@pytest.mark.parametrize("aggregate", ["first", "sum", "mean"])
@pytest.mark.parametrize(
    "change", [{"reward_range": [0, 10]}, {"window_seconds": 10}], ids=["range", "window"]
)
def test_a_reward_that_slips_in_once_a_narrowings_limits_have_lapsed_goes_by_the_new_rules(
    service, monkeypatch, aggregate, change
):
    service.create(aggregate=aggregate, reward_range=[0, 100], window_seconds=60, delivery_seconds=60)
    decision, occurred_at, amend = service.choose(), moment(service.clock()), amending.amend
    service.clock.advance(30)

    def amend_after_a_reward(*arguments):
        assert service.reward(decision, reward=70, event_id=1) == "counted"
        amend(*arguments)

    monkeypatch.setattr(amending, "amend", amend_after_a_reward)
    monkeypatch.setattr(narrowing, "_LAPSE_MS", -1)
    service.patch(**change)
    found, _ = stored(service)
    assert (found.counts.total.sum(), found.late.sum()) == ((10, 0) if "reward_range" in change else (0, 1))
    service.reward(decision, reward=4, event_id=2, occurred_at=occurred_at)
    capped = 14 if aggregate == "mean" else 10
    assert stored(service)[0].counts.total.sum() == (capped if "reward_range" in change else 4)


def test_a_correction_keeps_an_extreme_that_comes_meanwhile(service, monkeypatch):
    service.create(reward_range=[0, 100])
    first, second = service.choose_many(2)
    service.reward(first, reward=5)
    service.drain()
    experiment, set_extremes = service.parts.reports.experiment("test"), loading.set_extremes
    service.store.command("UNLINK", keys.of_experiment(experiment.id).marks)
    assert service.reward(first, reward=90) == "counted"  # which SQL refuses

    def set_after_a_reward(*arguments, **options):
        service.reward(second, reward=40)
        set_extremes(*arguments, **options)

    monkeypatch.setattr(loading, "set_extremes", set_after_a_reward)
    assert stored(service)[0].extremes == Extremes(0, 40)


@pytest.mark.parametrize(("ids", "suspect"), [({}, 30), ({"anonymous_id": "d"}, 0), ({"user_id": "u"}, 0)])
def test_only_repeats_for_a_decision_with_no_user_suggest_a_cache(service, ids, suspect):
    service.create()
    assert service.reward_many([service.choose(**ids)] * 31) == ["counted"] + ["duplicate"] * 30
    service.drain()
    assert service.sql("SELECT duplicates FROM progress") == [(suspect,)]
