"""What a metric's settings may be, and how they may change."""

import random
from contextlib import nullcontext

import pytest

from tests.support.service import KEYS
from whicharm.admin import changes
from whicharm.model.amendments import amend
from whicharm.model.definition import define
from whicharm.model.experiment import Experiment
from whicharm.problems import Problem

PATH = "/admin/experiments"
TEST = {"name": "test", "variants": ["a", "b"]}
LOAD_TIME = {"direction": "lower", "reward_range": [0, 10_000]}


def refusal(service, method="PATCH", **fields):
    reply = service.send(method, *((PATH, TEST | fields) if method == "POST" else (f"{PATH}/test", fields)))
    assert reply.status_code >= 400, reply.text
    return reply.status_code, reply.json["field"], reply.json["detail"]


def windows(definition):
    return [metric["window_seconds"] for metric in definition["metrics"]]


@pytest.mark.parametrize("low", [0, 100])
def test_a_new_metric_of_lower_amounts_must_say_what_no_report_is_worth(service, low):
    load = LOAD_TIME | {"reward_range": [low, 10_000]}
    further = {"metrics": ["other", {"name": "load"} | load]}
    refusals = [refusal(service, "POST", **load), refusal(service, "POST", **further)]
    assert service.send("POST", "/admin/apply", TEST | load).status_code == 422
    service.create()
    refusals += [refusal(service, **load), refusal(service, **further)]
    paths = ["missing_reward", "metrics[1].missing_reward"] * 2
    assert [each[:2] for each in refusals] == [(422, path) for path in paths]
    assert "best score" in refusals[0][2] and "mean" in refusals[0][2]


@pytest.mark.parametrize(
    "way",
    [{"missing_reward": 0}, {"aggregate": "mean"}, {"aggregate": "sum"}, {"reward_range": [0, 1]}],
    ids=str,
)
def test_other_lower_metrics_are_accepted_and_can_be_patched(service, way):
    service.create(**LOAD_TIME | way, metrics=[{"name": "load"} | LOAD_TIME | way])
    service.choose()
    assert service.patch(reward_range=[0, 20_000], metrics=[{"name": "load", "guardrail": True}])


@pytest.mark.parametrize(
    "fields", [{"policy": "ucb1"}, {"policy": "uniform"}, {"segments": ["x"]}, {"features": ["x"]}], ids=str
)
def test_a_mean_has_no_missing_reward_whatever_its_range(fields):
    assert define(TEST | fields | {"aggregate": "mean", "reward_range": [5, 500]}).missing_reward == 0


def test_a_mean_takes_no_missing_reward_and_no_duel(service):
    status, field, detail = refusal(service, "POST", aggregate="mean", missing_reward=1)
    assert (status, field, "adds nothing" in detail) == (422, "missing_reward", True)
    assert refusal(service, "POST", aggregate="mean", kind="duel")[:2] == (422, "aggregate")
    service.create(**LOAD_TIME, missing_reward=9000)
    mean = service.patch(aggregate="mean")
    assert mean["missing_reward"] == 0 and service.patch(**mean) == mean
    assert refusal(service, aggregate="first")[:2] == (422, "missing_reward")


def test_the_time_for_delivery_only_grows_after_the_first_trial(service):
    assert service.create("duel", kind="duel", delivery_seconds=60)["delivery_seconds"] == 60
    assert service.create(delivery_seconds=60, metrics=["refund"])["metrics"][0]["delivery_seconds"] == 0
    service.patch(delivery_seconds=30)
    service.choose()
    service.patch(delivery_seconds=90, metrics=[{"name": "refund", "delivery_seconds": 10}])
    assert refusal(service, delivery_seconds=60)[:2] == (409, "delivery_seconds")
    shorter = [{"name": "refund", "delivery_seconds": 5}]
    assert refusal(service, metrics=shorter)[:2] == (409, "metrics[0].delivery_seconds")


def test_only_an_unstated_window_follows_the_experiments(service):
    read = service.create(window_seconds=60, metrics=["free", {"name": "own", "window_seconds": 60}])
    service.choose()
    assert service.patch(**read) == read
    assert service.create(**read | {"name": "copy"}) == read | {"name": "copy"}
    read = service.patch(window_seconds=100)
    assert windows(read) == [100, 60]
    assert windows(service.patch(**read | {"window_seconds": 200})) == [200, 60]
    service.patch(metrics=[{"name": "free", "window_seconds": 200}, {"name": "own", "window_seconds": None}])
    read = service.patch(window_seconds=300)
    assert windows(read) == [200, 300]
    read["metrics"][1]["window_seconds"] = 400
    service.patch(**read)
    assert windows(service.patch(window_seconds=500)) == [200, 400]


def test_a_file_that_states_a_window_as_it_stands_changes_nothing_and_keeps_it_when_widening(service):
    service.create(window_seconds=60, metrics=["error"])
    file = TEST | {"window_seconds": 60, "metrics": [{"name": "error", "window_seconds": 60}]}
    assert service.send("POST", PATH, file).status_code == 200
    assert service.ok("POST", "/admin/apply", file)["action"] == "unchanged"
    assert windows(service.ok("POST", "/admin/apply", file | {"window_seconds": 90})["after"]) == [60]


@pytest.mark.storage
@pytest.mark.parametrize("is_main", [True, False])
def test_a_range_and_a_window_narrow_only_while_every_counted_reward_fits(service, monkeypatch, is_main):
    def settings(**fields):
        return fields if is_main else {"metrics": [{"name": "order"} | fields]}

    path = "" if is_main else "metrics[0]."
    before = service.create(**settings(reward_range=[0, 10**6], window_seconds=100))
    first, second = service.choose_many(2)
    service.clock.advance(30)
    metric = "reward" if is_main else "order"
    service.reward(first, reward=640, metric=metric)
    with monkeypatch.context() as patched:
        patched.setattr(service.parts.shards, "publish", lambda *_: None)  # so only the stream has the reward
        status, field, detail = refusal(service, **settings(reward_range=[0, 500], window_seconds=50))
        assert (status, field, "640" in detail) == (409, f"{path}reward_range", True)
        too_short = settings(reward_range=[0, 700], window_seconds=20)
        assert refusal(service, **too_short)[:2] == (409, f"{path}window_seconds")
        fitting = settings(reward_range=[0, 640], window_seconds=40)
        assert service.ok("POST", "/admin/apply?dry_run=true", TEST | fitting)["action"] == "updated"
    assert service.ok("GET", f"{PATH}/test") == before
    service.patch(**fitting)
    assert service.choose()["reason"] == "policy"
    assert service.reward(first, reward=640, metric=metric) == "duplicate"
    service.clock.advance(20)
    assert service.reward(second, reward=1, metric=metric) == "late"
    assert service.report()["reward_statuses"]["counted"] == 1


@pytest.mark.storage
@pytest.mark.parametrize("aggregate", ["first", "sum", "mean"])
@pytest.mark.parametrize("ending", ["published", "refused", "killed"])
def test_a_reward_that_would_not_fit_waits_for_a_narrowing(service, monkeypatch, aggregate, ending):
    def status(decision, amount, event_id=1):
        body = {"decision_id": decision["decision_id"], "reward": amount, "event_id": event_id}
        return worker.send("POST", "/reward", body).json["status"]

    def check_and_race(*arguments):
        check(*arguments)
        assert [status(old, 5), status(large, 50), status(below, -5)] == [503, 503, "counted"]
        assert [status(small, 6), status(small, 50)] == ["counted", "duplicate"]
        assert status(small, 6, 2) == {"first": "duplicate", "sum": 503, "mean": "counted"}[aggregate]
        if ending != "published":
            raise Problem(409, "has_trials", "No.") if ending == "refused" else SystemExit

    service.create(reward_range=[0, 100], window_seconds=1000, aggregate=aggregate, clip_rewards=True)
    old, worker, check = service.choose(), service.another_worker(), changes.check_narrowing
    service.clock.advance(300)
    small, large, below = service.choose_many(3)
    monkeypatch.setattr(changes, "check_narrowing", check_and_race)
    with nullcontext() if ending == "published" else pytest.raises((Problem, SystemExit)):
        service.parts.admin.update(
            "test",
            {"reward_range": [0, 10], "window_seconds": 200},
            service.services.callers.with_key(KEYS.admin[0]),
        )
    service.clock.advance(61 * (ending == "killed"))
    assert [status(old, 5), status(large, 50)] == ["late" if ending == "published" else "counted", "counted"]
    service.drain()
    assert service.audit().faults == []


def test_a_prior_keeps_its_meaning_through_a_wider_range_and_back():
    rng = random.Random(1)
    for _ in range(50):
        prior = {"alpha": rng.uniform(0.5, 50), "beta": rng.uniform(0.5, 50)}
        fields = {"reward_range": [0, 10], "direction": rng.choice(["higher", "lower"])}
        start = define(TEST | fields | {"variants": [{"name": "a", "prior": prior}, "b"]})
        wide = amend(
            Experiment(1, 1, 1, start, 0), {"reward_range": [-rng.uniform(0, 100), rng.uniform(10, 1000)]}, 0
        )
        back = amend(Experiment(1, 1, 2, wide, 0), {"reward_range": [0, 10]}, 0).variants[0].prior
        assert {"alpha": back.alpha, "beta": back.beta} == pytest.approx(prior)


@pytest.mark.parametrize("high", [40, 60])  # below its mean, and too near it for its variance
def test_a_prior_that_a_narrower_range_cannot_hold_must_be_restated(service, high):
    service.create(variants=["a", {"name": "b", "prior": {"alpha": 1, "beta": 1}}], reward_range=[0, 100])
    assert refusal(service, reward_range=[0, high])[:2] == (422, "variants[1].prior")
    assert service.patch(reward_range=[0, high], variants=[{"name": "b", "prior": None}])


@pytest.mark.storage
def test_redis_follows_a_history_that_is_restored_to_before_a_widening(service):
    service.create(window_seconds=10)
    on_time, late = service.choose_many(2)
    service.reward(on_time)
    service.clock.advance(20)
    assert service.reward(late) == "late"
    service.drain()
    backup = service.sql_contents()
    service.patch(window_seconds=100)
    service.drain()
    assert service.redis_counts().rewarded.sum() == 2
    service.restore_sql(backup)
    service.drain()
    assert (service.redis_counts().rewarded.sum(), service.audit().faults) == (1, [])
