"""How often verdicts are wrong, how often they come, and whether intervals cover. A few minutes.

Usage: python -m benchmarks.calibration
"""

import numpy as np

from tests.support.report_scores import play_and_score
from whicharm.learners.config import LearnerConfig
from whicharm.offline.simulation.rates import RatesWorld
from whicharm.offline.simulation.scenario import Scenario
from whicharm.policies import Policy

RUNS = 1000
DRIFTS = ("none", "rising", "falling", "sine", "step")


def row(label, rates, decisions, goal, policy="tuned_thompson", min_share=0.0, **world):
    scenario, rng = Scenario(np.array([rates]), decisions, **world), np.random.default_rng(0)
    runs, reports = play_and_score(
        RatesWorld(scenario, LearnerConfig(Policy(policy), goal, min_share), RUNS, rng)
    )
    given = runs.gain_covered[~np.isnan(runs.gain_covered)]
    print(
        f"{label:<32}{goal:<8}{world.get('drift') or 'flat':<9}"
        f"{runs.wrong.mean():>7.1%}{runs.correct.mean():>8.1%}"
        f"{runs.regret.mean() / max(runs.even_split_regret.mean(), 1e-9):>9.3f}"
        f"{f'{given.mean():.1%}' if given.size else '-':>8}{(runs.regret <= reports.at_most).mean():>9.1%}",
        flush=True,
    )


def main():
    print(
        f"{'case':<32}{'goal':<8}{'drift':<9}{'wrong':>7}{'right':>8}{'regret':>9}{'gain':>8}{'at_most':>9}"
    )
    for drift in DRIFTS:
        for goal in ("earn", "decide"):
            for variants in (2, 4):
                row(f"{variants} identical at 5%", [0.05] * variants, 100_000, goal, drift=drift)
        row("5% against 6%", [0.05, 0.06], 100_000, "decide", drift=drift)
        row("5% against three at 4%", [0.04, 0.04, 0.04, 0.05], 100_000, "earn", drift=drift)
        row(
            "the same, thompson, floor 0.01",
            [0.04] * 3 + [0.05],
            100_000,
            "earn",
            "thompson",
            0.01,
            drift=drift,
        )
        row("4% against 6%, 2,000 trials", [0.04, 0.06], 2000, "earn", drift=drift)
        row("2% against 1%, 5,000 trials", [0.02, 0.01], 5000, "earn", drift=drift)
    row("50% against 52%", [0.5, 0.52], 100_000, "decide")
    for goal in ("earn", "decide"):
        row("50% pay 0.4, 1% pay 20, of 100", [0.5, 0.01], 100_000, goal, orders=np.array([0.004, 0.2]))
    for high in (500, 2000):
        for orders in ((60, 72), (60, 60)):
            row(
                f"orders {orders}, range {high}",
                [0.03, 0.03],
                200_000,
                "decide",
                orders=np.array(orders) / high,
            )


if __name__ == "__main__":
    main()
