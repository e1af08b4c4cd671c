"""Verdicts and `personalisation` with features. In the case `equal`, every winner is a false one.

Takes the case, the number of runs, and the decisions in each.
"""

import sys

import numpy as np

from whicharm.inference.sequential_test import SequentialTest
from whicharm.offline.simulation import audiences
from whicharm.offline.simulation.contexts import play
from whicharm.offline.simulation.scenario import Rules, Scenario
from whicharm.policies import Policy
from whicharm.stats.sums import Individuals


def judged(run):
    """Returns whether a winner was ever named, and the test as it ended."""
    count = run.allocations.shape[1]
    test, was_named = SequentialTest(count), False
    while test.checkpoint <= len(run.variants):
        rows = slice(test.judged_trials, test.checkpoint)
        test.add(Individuals(run.allocations[rows], run.variants[rows], run.rewards[rows]))
        test.judge()
        was_named |= test.winners(np.ones(count, bool)).any()
    return was_named, test


def measure(case, seed, decisions):
    scenario, rules = Scenario(np.empty(0), decisions), Rules(Policy("tuned_thompson"))
    run = play(audiences.shop(case), scenario, rules, np.random.default_rng(seed))
    was_named, test = judged(run)
    means, variants = run.means[: test.judged_trials], run.variants[: test.judged_trials]
    truth = means[np.arange(len(variants)), variants].sum() - means.sum(0).max()
    found = test.personalisation.result(test.judged_trials)
    return was_named, found.low <= truth <= found.high, truth, found.estimate, found.high - found.low


if __name__ == "__main__":
    case, *sizes = sys.argv[1:] or ("equal", 200, 50_000)
    runs, decisions = map(int, sizes)
    named, covered, truth, estimate, width = np.mean(
        [measure(case, seed, decisions) for seed in range(runs)], 0
    )
    print(f"{runs} runs of {decisions:,}: a winner in {named:.1%}; `personalisation` covers in {covered:.1%}")
    print(f"It is {truth:.0f} on average, estimated at {estimate:.0f}, with an interval {width:.0f} wide")
