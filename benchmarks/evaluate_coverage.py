"""How often `evaluate`'s interval holds the truth. Exits 1 under 90%.

Usage: python -m benchmarks.evaluate_coverage
"""

import sys

import numpy as np

from tests.support.logs import logged
from whicharm.learners.config import LearnerConfig
from whicharm.offline.evaluation.estimates import evaluate
from whicharm.offline.evaluation.targets import Always, Replay, Uniform
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import simulate
from whicharm.policies import Policy

RATES = np.array([0.04, 0.05, 0.06])
ROWS, LOGS = 20_000, 100


def main() -> int:
    rng, thompson = np.random.default_rng(0), Policy("thompson")
    regret = simulate(
        Scenario(RATES[None], ROWS), LearnerConfig(thompson), 1000, rng, analyse=False
    ).regret.mean()
    cases = {
        "uniform": (Uniform, RATES.mean()),
        "always the worst": (lambda: Always(0), RATES[0]),
        "thompson": (lambda: Replay(thompson, len(RATES), rng), RATES.max() - regret / ROWS),
    }
    lowest = 1.0
    for source in ("uniform", "tuned_thompson"):
        logs = [logged(RATES, ROWS, rng, source) for _ in range(LOGS)]
        for name, (target, truth) in cases.items():
            given = [one for log in logs if (one := evaluate(log, name, target())).interval]
            covered = np.mean([one.interval[0] <= truth <= one.interval[1] for one in given])
            mean = np.mean([one.estimate for one in given])
            print(f"{name} on {source}: {covered:.0%} of {len(given)}, mean {mean:.4f}, truth {truth:.4f}")
            lowest = min(lowest, covered)
    return int(lowest < 0.9)


if __name__ == "__main__":
    sys.exit(main())
