"""A reported rate is not biased by a ramp, and its interval covers in small segments and wide experiments."""

from collections import Counter

import numpy as np
import pytest

from tests.support.splits import DEFAULT, Phase, Played
from whicharm.history.changes import split_changes_ms
from whicharm.learners.config import LearnerConfig
from whicharm.offline.rehearsal import Rehearsal
from whicharm.stats.sums import Sums

FLIP = [Phase(8000, (9, 1)), Phase(8000, (1, 9), (3, 3))]
SMALL = (0.96, 0.04)


@pytest.mark.parametrize(
    "options",
    [{}, {"amounts": True}, {"rates": [[0.022, 0.02], [0.044, 0.04]], "sizes": (0.7, 0.3)}],
    ids=["clicks", "amounts", "segments"],
)
def test_a_ramp_on_launch_day_does_not_flatter_the_variant_that_gains_traffic(options):
    played = Played(**{"rates": [0.022, 0.02], "phases": FLIP, "runs": 300} | options)
    assert played.ratio() == pytest.approx(1, abs=0.035)
    assert played.covers().min() >= 0.92


@pytest.mark.parametrize(
    "phases",
    [
        [Phase(30_000, (95, 5), (0.6, 1.1)), Phase(30_000, (1, 1), (1.1, 1.6))],
        [Phase(8000, (9, 1)), Phase(8000, (1, 9))],
        [Phase(8000, (1, 0)), Phase(8000, (1, 1), (1.3, 1.3))],
        [Phase(2000), Phase(8000, (1, 9), (1.3, 1.3))],
    ],
    ids=["rising", "steady", "enabled", "from a learning policy"],
)
def test_equal_variants_seldom_look_unequal_after_a_change(phases):
    chances = Played([0.05, 0.05], phases, 600).chances_best()
    assert (chances > 0.95).mean(0).max() <= 0.07


def serve(service, rates, rounds, further=None, **fields):
    """Rewards each variant at exactly its rate, and at its rate in `further` for the metric of that name."""
    served = Counter()
    for _ in range(rounds):
        chosen = service.choose_many(200, **fields)
        places = [served.update([each["variant"]]) or served[each["variant"]] for each in chosen]
        for metric, own in (({}, rates), ({"metric": "further"}, further)):
            if own:
                won = [
                    each
                    for each, place in zip(chosen, places, strict=True)
                    if round(place * own[each["variant"]]) > round((place - 1) * own[each["variant"]])
                ]
                service.reward_many(won, reward=1, **metric)
        service.clock.advance(60)
    service.drain()


def weighted(a, b):
    return [{"name": "a", "weight": a}, {"name": "b", "weight": b}]


@pytest.mark.parametrize("features", [[], ["country"]], ids=["plain", "features"])
@pytest.mark.parametrize("change", ["weights", "added"])
def test_every_metric_is_fair_within_an_hour_of_a_launch(service, features, change):
    fields = {"context": {"country": "fr"}} if features else {}
    first = weighted(9, 1) if change == "weights" else ["a", "c"]
    service.create(variants=first, policy="uniform", features=features, metrics=[{"name": "further"}])
    before = {"a": 0.2, "b": 0.2, "c": 0.2}
    serve(service, before, 10, before, **fields)
    service.patch(variants=weighted(1, 9) if change == "weights" else ["a", "c", "b"])
    after = dict.fromkeys(before, 0.26)
    serve(service, after, 10, after, **fields)
    report = service.report()
    for variants in (report["variants"], report["metrics"][0]["variants"]):
        assert variants[-1]["observed_rate"] > 1.1 * variants[0]["observed_rate"]
        assert [each["rate"] for each in variants] == pytest.approx([0.23] * len(variants), rel=0.025)


def test_only_a_change_that_may_move_traffic_starts_a_phase(service):
    service.create(policy="uniform")
    service.patch(window_seconds=30 * 86_400)
    with service.database.reading() as connection:
        assert split_changes_ms(connection, service.parts.reports.experiment("test")) == []
    service.patch(min_share=0.1)
    with service.database.reading() as connection:
        assert split_changes_ms(connection, service.parts.reports.experiment("test")) == [service.clock()]


@pytest.mark.parametrize("weights", [(1, 1), None], ids=["uniform", "default"])
def test_a_small_segment_whose_winner_differs_is_shown_its_own_figures(weights):
    played = Played([[0.1, 0.05], [0.05, 0.1]], [Phase(5000, weights)], 800, SMALL)
    assert played.estimate(1).rates.mean(0) == pytest.approx([0.05, 0.1], rel=0.15)
    assert played.covers(1).min() >= 0.9
    sizes = played.learner.timeline.trials.sum(-1, keepdims=True)
    mean = sum(sizes[:, each] * played.estimate(each).rates for each in (0, 1)) / sizes.sum(1)
    assert mean == pytest.approx(played.estimate().rates, rel=1e-6)


def test_intervals_cover_among_a_thousand_barely_tried_variants():
    rng, rates = np.random.default_rng(0), np.linspace(0.01, 0.3, 1000)
    service = Rehearsal((1, 1, 1000), LearnerConfig(DEFAULT))
    trials, successes = np.zeros((2, 1, 1, 1000))
    for now in range(30):  # as a bandit would, it goes on only with those that look good
        more = 5.0 * ((successes + 1) / (trials + 2) > 0.22)
        won = rng.binomial(more.astype(int), rates).astype(float)
        service.add_trials(1000 * now, np.ones(1000, bool), Sums(more, won, won), won.sum())
        trials, successes = trials + more, successes + won
    low, high = service.learner(30_000, for_report=True).estimate(np.ones(1000, bool)).interval
    assert ((low <= rates) & (rates <= high)).mean() >= 0.9
