"""Regret against the best fixed variant where rewards follow no steady law: 100,000 trials. A minute."""

import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.offline.files.rates import Rates
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import simulate
from whicharm.policies import Policy

TRIALS, RUNS = 100_000, 2000


def periods(ends, rates):
    return Rates(list("abcd"), np.array(rates), np.diff([0, *ends, TRIALS]) / TRIALS)


FLIPS = [round(100 * 1.6**power) for power in range(15)]
CASES = {
    "tide": periods(FLIPS, [np.add([0.2, 0.02][turn % 2], [0.01, 0, 0, 0]) for turn in range(16)]),
    "trap": periods([10_000], [[0.02, 0.05, 0.04, 0.04], [0.08, 0.05, 0.04, 0.04]]),
    "steady": periods([], [[0.05, 0.04, 0.04, 0.04]]),
}

if __name__ == "__main__":
    for case, rates in CASES.items():
        scenario = Scenario(rates.overall[None], TRIALS, periods=rates)
        # The simulator measures against each period's best.
        head_start = TRIALS * (rates.shares @ rates.by_period.max(1) - rates.overall.max())
        for name in ("tsallis_inf", "tuned_thompson", "thompson"):
            regret = (
                simulate(scenario, LearnerConfig(Policy(name)), RUNS, np.random.default_rng(0), False).regret
                - head_start
            )
            print(f"{case}, {name}: {regret.mean():.0f} ± {regret.std(ddof=1) / RUNS**0.5:.0f}", flush=True)
