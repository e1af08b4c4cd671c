"""Plays a simulation, and compares the report that each run would end with against the truth."""

from typing import NamedTuple

import numpy as np

from whicharm.learners.rates.regret import Beliefs, estimate_regret
from whicharm.offline.simulation.simulator import Simulation
from whicharm.policies import Bools, Floats, probability_best
from whicharm.stats.beta import Beta


class ReportScores(NamedTuple):
    probability_best: Floats  # the report's figure, summed over the variants that are truly best
    interval_covers: Bools  # (runs, K): whether the variant's interval holds its true rate
    regret: Floats  # the report's estimate, scaled up for the rewards that come after the window
    at_most: Floats  # the report's upper bound on the regret, scaled likewise


def play_and_score(world, analyse=True):
    """Plays a `RatesWorld`. Returns its `Runs` and their `ReportScores`."""
    simulation, scenario = Simulation(world, analyse), world.scenario
    truth = np.zeros((world.runs, world.variants))  # had each variant been given to every trial
    for start, end, *_ in simulation.stretches():
        means = scenario.means(scenario.chances(world.rates, (start + end) / 2)).mean(1)
        truth += means * world.in_time * (end - start) / scenario.decisions
    wait = world.window if np.any(scenario.delay) else 0
    learner = world.service.learner(scenario.decisions + wait, for_report=True)
    estimate = learner.estimate(np.ones(world.variants, bool))
    low, high = estimate.interval
    is_best = np.isclose(truth, truth.max(-1, keepdims=True), rtol=1e-9, atol=0)
    beliefs = np.moveaxis(np.array(learner.beliefs()), 2, 0)
    regrets = [
        estimate_regret(Beliefs(*(Beta(*each) for each in run)), trials, world.rng)
        for run, trials in zip(beliefs, world.service.cohorts.sums.trials.sum(0), strict=True)
    ]
    return simulation.results(), ReportScores(
        (probability_best(*estimate.posterior) * is_best).sum(-1),
        (low <= truth) & (truth <= high),
        *np.array([(each.estimate, each.at_most) for each in regrets]).T
        * learner.scale.span
        / world.in_time.mean(),
    )
