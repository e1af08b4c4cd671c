"""Decisions a second of `whicharm simulate`, against a Thompson loop in river. Needs `pip install river`."""

import random
import subprocess
import sys
import time
from pathlib import Path

from river import bandit, proba

RATES = (0.04, 0.04, 0.04, 0.05)
DECISIONS, RUNS = 200_000, 1000


def river_rate():
    policy, luck = bandit.ThompsonSampling(reward_obj=proba.Beta(), seed=0), random.Random(0)
    arms, start = list(range(len(RATES))), time.perf_counter()
    for _ in range(DECISIONS):
        arm = policy.pull(arms)
        policy.update(arm, luck.random() < RATES[arm])
    return DECISIONS / (time.perf_counter() - start)


def own_rate():
    """The whole command: start-up, verdicts and gain included."""
    options = f"--rates {','.join(map(str, RATES))} --policy thompson --decisions {DECISIONS} --runs {RUNS}"
    start = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("whicharm"), "simulate", *options.split()], check=True)
    return DECISIONS * RUNS / (time.perf_counter() - start)


if __name__ == "__main__":
    theirs, ours = river_rate(), own_rate()
    print(f"river {theirs:,.0f} a second; whicharm {ours:,.0f}; ratio {ours / theirs:,.0f}")
