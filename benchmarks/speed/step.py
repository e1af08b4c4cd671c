"""Fifty experiments at full speed while the base rate doubles: regret over HTTP against the simulator's."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.speed.rig import KEYS, ratio
from tests.support.servers import serve
from whicharm.learners.config import LearnerConfig
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import simulate
from whicharm.policies import Policy

EXPERIMENTS, EACH_IN_A_BATCH, CALLERS = 50, 20, 4
SCENARIO = Scenario(np.array([[0.05, 0.04, 0.04, 0.04]]), 100_000, "step", window=1)


def step(folder):
    def play(start):
        decisions = server.post("/choose/batch", {"requests": requests})["results"]
        assert all(each["counted"] for each in decisions)
        chances = SCENARIO.chances(SCENARIO.rates[0], start)
        own = chances[[int(each["variant"]) for each in decisions]]
        won = np.flatnonzero(np.random.default_rng(start).random(len(own)) < own)
        server.post(
            "/reward/batch", {"requests": [{"decision_id": decisions[at]["decision_id"]} for at in won]}
        )
        return (chances.max() - own).reshape(-1, EXPERIMENTS).sum(0)

    requests = [{"experiment": f"step{number}"} for number in range(EXPERIMENTS)] * EACH_IN_A_BATCH
    with serve(folder, env=KEYS) as server, ThreadPoolExecutor(CALLERS) as callers:
        for number in range(EXPERIMENTS):
            server.post("/admin/experiments", {"name": f"step{number}", "variants": list("0123")})
        started = time.monotonic()
        served = sum(callers.map(play, range(0, SCENARIO.decisions, EACH_IN_A_BATCH)))
        rate = EXPERIMENTS * SCENARIO.decisions / (time.monotonic() - started)
    config = LearnerConfig(Policy("tuned_thompson"))
    simulated = simulate(SCENARIO, config, 1000, np.random.default_rng(0), analyse=False).regret
    for label, regret in ((f"over HTTP, {rate:,.0f} decisions a second", served), ("simulated", simulated)):
        error = regret.std() / len(regret) ** 0.5
        print(f"  {label}: regret {regret.mean():.1f} ± {error:.1f}, median {np.median(regret):.1f}")
    ratio("regret over HTTP to the simulator's", served.mean() / simulated.mean(), at_most=1.2)
