"""Regret over 10,000 duels, and false winners among equals. A minute."""

import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.offline.simulation.duels import DuelWorld
from whicharm.offline.simulation.simulator import Simulation
from whicharm.policies import Policy

DUELS, RUNS = 10_000, 1000
LADDER = 0.5 + 0.05 * (np.arange(5) - np.arange(5)[:, None])
RING = np.array([[0.5, 0.6, 0.6, 0.6], [0.4, 0.5, 0.9, 0.1], [0.4, 0.1, 0.5, 0.9], [0.4, 0.9, 0.1, 0.5]])


def play(preferences, policy="tuned_thompson", goal="earn", first_bias=0.0):
    config, rng = LearnerConfig(Policy(policy), goal), np.random.default_rng(0)
    return Simulation(DuelWorld(preferences, DUELS, config, RUNS, rng, first_bias)).run()


if __name__ == "__main__":
    for name, preferences in (("ladder", LADDER), ("ring", RING)):
        for label, options in (
            ("earn", {}),
            ("decide", {"goal": "decide"}),
            ("even pairs", {"policy": "uniform"}),
        ):
            runs = play(preferences, **options)
            print(
                f"{name}, {label}: regret {runs.regret.mean():.1f} ± {runs.regret.std() / RUNS**0.5:.1f},",
                f"a winner in {np.isfinite(runs.verdict_at).mean():.1%}, wrong in {runs.wrong.mean():.1%}",
            )
    for count in (2, 5):
        for goal in ("earn", "decide"):
            for bias in (0, 0.2):
                wrong = play(np.full((count, count), 0.5), goal=goal, first_bias=bias).wrong.mean()
                print(f"{count} equals, {goal}, the first favoured by {bias}: false winners {wrong:.1%}")
