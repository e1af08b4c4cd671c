"""Attributes narrow every metric's comparisons, through the whole service."""

import numpy as np
import pytest

from tests.history.plain_sums import assert_sums_are_of_the_rows
from whicharm.inference.sequential_test import SequentialTest

AMOUNTS = {"reward_range": [0, 100], "clip_rewards": True}
METRICS = [
    {"name": "click"},
    {"name": "load", "aggregate": "mean", "direction": "lower"} | AMOUNTS,
    {"name": "refunds", "aggregate": "sum", "direction": "lower", "guardrail": {"tolerance": 0.5}} | AMOUNTS,
]
PREDICTIONS = "SELECT * FROM predictions ORDER BY metric, decided_at_ms, nonce"


def play(service, count, lift=0.0, metrics=(), segments=(None,), seed=0, days=0):
    """Serves users whose `spend` and `plan` tell much of every reward, which come after `days`."""
    rng = np.random.default_rng(seed)
    spends, is_pro = rng.lognormal(2, 0.6, count), rng.random(count) < 0.5
    requests = [
        {
            "experiment": "test",
            "user_id": f"u{seed}-{n}",
            "segment": segments[n % len(segments)],
            "context": {"spend": spends[n], "plan": "secret-plan" if is_pro[n] else "free"},
        }
        for n in range(count)
    ]
    decisions, rewards = service.ok("POST", "/choose/batch", {"requests": requests})["results"], []
    for decision, worth in zip(decisions, spends + 10 * is_pro, strict=True):
        for metric in (None, *metrics):
            amount = worth * rng.gamma(25, 0.04) * (1 + lift * (decision["variant"] == "b" and not metric))
            reward = float(amount > 14) if metric == "click" else amount
            rewards.append(
                {"decision_id": decision["decision_id"], "metric": metric, "reward": reward, "event_id": 1}
            )
    for _ in range(days):
        service.clock.advance(86_400)
        service.drain()
    for start in range(0, len(rewards), 1000):
        service.ok("POST", "/reward/batch", {"requests": rewards[start : start + 1000]})
    service.clock.advance(20)
    service.drain()


def create(service, **fields):
    defaults = {"attributes": ["spend", "plan"], "policy": "uniform", "window_seconds": 10}
    service.create(**defaults | AMOUNTS | fields)


def width(interval):
    return interval[1] - interval[0]


def test_every_metric_is_narrowed_and_shows_one_lift(service):
    create(service, metrics=METRICS, segments=["x", "y"])
    assert service.report()["variance_removed"] is None
    play(service, 1000, metrics=[each["name"] for each in METRICS], segments=("x", "y"))
    report = service.report()
    assert_sums_are_of_the_rows(service, "test")
    assert all(0.4 < each["variance_removed"] <= 0.9 for each in (report, *report["metrics"]))
    for part in (report, *report["metrics"], *report["segments"]):
        control, other = part["variants"]
        assert other["lift"] == pytest.approx(other["rate"] / control["rate"] - 1)
        assert other["lift"] == pytest.approx(
            np.mean(other["lift_interval"]), abs=0.1 * width(other["lift_interval"])
        )
        assert other["interval"][0] < other["rate"] < other["interval"][1]

    service.patch(attributes=[])
    plain = service.report()
    assert plain["variance_removed"] is None
    assert width(report["variants"][1]["lift_interval"]) < 0.7 * width(plain["variants"][1]["lift_interval"])
    assert report["recommendation"]["expected_loss"] != plain["recommendation"]["expected_loss"]


def test_the_planned_look_is_adjusted(service, monkeypatch):
    looks, take = [], SequentialTest.take_planned_look

    def watch(test, first_trials, earlier):
        looks.append(first_trials.contrast(test.extremes).variance_removed[0, 1])
        return take(test, first_trials, earlier)

    monkeypatch.setattr(SequentialTest, "take_planned_look", watch)
    create(service, planned_trials=600)
    play(service, 600, lift=0.5)
    report = service.report()
    assert report["verdict"]["winner"] == "b"
    assert looks == [pytest.approx(report["variance_removed"])]
    assert looks[0] > 0.3


def test_an_experiment_without_attributes_stores_nothing_for_them(service):
    create(service, attributes=[])
    play(service, 200)
    assert service.sql("SELECT * FROM predictors") == service.sql(PREDICTIONS) == []
    assert not service.sql("SELECT has_predictions FROM sequential_tests")[0][0]


@pytest.mark.storage
def test_erasure_and_recounts_leave_the_predictions_and_no_values(service):
    create(service, attributes=[])
    play(service, 100)
    service.patch(attributes=["spend", "plan"])
    play(service, 500, seed=1)
    before, predictions = service.report(), service.sql(PREDICTIONS)
    assert len(predictions) == 400  # the first hundred with attributes had no model yet
    assert b"secret-plan" in bytes(service.sql("SELECT model FROM predictors")[0][0])

    service.ok("POST", "/admin/erasures", {"user_id": "u1-400"})
    service.drain()
    assert service.sql("SELECT model FROM predictors") == [(None,)]
    service.patch(window_seconds=12)
    service.drain()
    assert service.sql(PREDICTIONS) == predictions
    assert service.report()["variance_removed"] == pytest.approx(before["variance_removed"])

    play(service, 50, seed=2)
    assert len(service.sql(PREDICTIONS)) == 450
    assert_sums_are_of_the_rows(service, "test")


@pytest.mark.storage
def test_an_attribute_that_is_added_helps_at_once(service):
    create(service, attributes=["never_sent"], window_seconds=7 * 86_400)
    play(service, 1000)
    service.patch(attributes=["never_sent", "spend", "plan"])
    play(service, 800, seed=1)
    assert len(service.sql(PREDICTIONS)) == 700
    assert service.report()["variance_removed"] > 0.25
    service.patch(attributes=["plan", "spend"])
    play(service, 50, seed=2)
    assert len(service.sql(PREDICTIONS)) == 750


def test_rewards_that_all_come_days_later_are_adjusted_from_the_first_trials_on(service):
    create(service, window_seconds=7 * 86_400)
    play(service, 800, days=3)
    service.clock.advance(86_400)
    service.drain()
    assert service.report()["variance_removed"] > 0.4
    assert_sums_are_of_the_rows(service, "test")


@pytest.mark.storage
def test_features_are_attributes_too(service):
    create(service, attributes=[], features=["spend", "plan"])
    play(service, 600)
    assert service.report()["variance_removed"] > 0.4
    assert_sums_are_of_the_rows(service, "test")
