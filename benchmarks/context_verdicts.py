"""Verdicts and `personalisation` with features. In the case `equal`, every winner is a false one.

Takes the case, the number of runs, and the decisions in each.
"""

import sys

import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.offline.simulation import audiences
from whicharm.offline.simulation.contexts import ContextWorld
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import Simulation
from whicharm.policies import Policy


def measure(case, seed, decisions):
    scenario, config = Scenario(np.empty(0), decisions), LearnerConfig(Policy("tuned_thompson"))
    world = ContextWorld(audiences.shop(case), scenario, config, np.random.default_rng(seed))
    simulation = Simulation(world)
    was_named = np.isfinite(simulation.run().verdict_at[0])
    found = simulation.scorer.ledger.personalisation.result(decisions)
    truth = world.means[np.arange(decisions), world.served].sum() - world.means.sum(0).max()
    return was_named, found.low <= truth <= found.high, truth, found.estimate, found.high - found.low


if __name__ == "__main__":
    case, *sizes = sys.argv[1:] or ("equal", 200, 50_000)
    runs, decisions = map(int, sizes)
    named, covered, truth, estimate, width = np.mean(
        [measure(case, seed, decisions) for seed in range(runs)], 0
    )
    print(f"{runs} runs of {decisions:,}: a winner in {named:.1%}; `personalisation` covers in {covered:.1%}")
    print(f"It is {truth:.0f} on average, estimated at {estimate:.0f}, with an interval {width:.0f} wide")
