"""Small runs of the cases in `benchmarks/answers.py`, with the 7-day window."""

import numpy as np
import pytest

from benchmarks import answers
from benchmarks.answers import DECIDE, QUICK, UNIFORM, world_of
from whicharm.offline.simulation.rates import RatesWorld
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import Simulation


@pytest.fixture(autouse=True)
def few_runs(monkeypatch):
    monkeypatch.setattr(answers, "RUNS", 60)


def test_a_winner_comes_soon_after_the_first_window_and_never_before():
    days = Simulation(world_of([0.03, 0.039], 4000, 9, UNIFORM, delays=QUICK)).run().verdict_at / 4000
    assert days.min() > 7 and np.median(days) < 7.5


@pytest.mark.parametrize("drift", ["none", "falling"])
def test_a_variant_neither_wins_nor_loses_by_paying_on_day_5(drift):
    world = world_of([0.03, 0.03], 12_000, 9, UNIFORM, delays=answers.paying_on_day(5), drift=drift)
    assert Simulation(world).run().wrong.mean() <= 0.05


def test_a_guardrail_stops_doubled_errors_within_hours_and_retracts_a_false_stop():
    stop_at, retracted = answers.watch_guardrail([0.02, 0.04], 12_000, 1, QUICK)
    assert np.median(stop_at) < 0.6 and not retracted.any()
    stop_at, retracted = answers.watch_guardrail([0.03, 0.03], 12_000, 1, answers.paying_on_day(3))
    assert retracted[np.isfinite(stop_at)].mean() > 0.7


def test_rare_large_rewards_in_a_tight_range_make_few_false_winners(monkeypatch):
    monkeypatch.setattr(answers, "RUNS", 600)
    world = world_of([0.5, 0.01], 1000, 10, UNIFORM, window=0, orders=np.array([0.02, 1]), order_sigma=1e-9)
    assert Simulation(world).run().wrong.mean() <= 0.05


def test_the_quicker_of_two_equals_is_seldom_named_under_a_window_far_too_short():
    scenario = Scenario(np.full((1, 2), 0.05), 16_000, delay=np.array([1, 4]) / 16, window=0.25)
    runs = Simulation(RatesWorld(scenario, DECIDE, 200, np.random.default_rng(0))).run()
    assert runs.wrong.mean() <= 0.1
