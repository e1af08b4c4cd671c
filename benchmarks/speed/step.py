"""Regret over HTTP, with many experiments at full speed, against the same policy's in the simulator."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.speed.rig import KEYS, ratio
from tests.support.servers import serve
from whicharm.learners.config import LearnerConfig
from whicharm.offline.files.rates import Rates, read_experiments
from whicharm.offline.files.results.reader import ResultsFile
from whicharm.offline.files.table import TextFile
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import simulate
from whicharm.offline.simulation.study import by_size
from whicharm.policies import Policy

AT_ONCE, EACH_IN_A_BATCH, CALLERS = 50, 20, 4


def step(folder):
    """The base rate doubles. Regret has a long tail, so fewer experiments would say little."""
    rates = Rates.steady({"a": 0.05, "b": 0.04, "c": 0.04, "d": 0.04})
    compare(folder, [rates] * 200, Scenario(np.empty(0), 100_000, "step", window=1), runs=10, at_most=1.15)


def upworthy(folder):
    """The first 500 tests in the file that UPWORTHY_FILE names, at their observed rates."""
    if not (file := os.environ.get("UPWORTHY_FILE")):
        print("  skipped: set UPWORTHY_FILE to a file for benchmarks/upworthy.py", file=sys.stderr)
        return
    experiments = read_experiments(ResultsFile(TextFile(Path(file))))[:500]
    compare(folder, experiments, Scenario(np.empty(0), 20_000, window=1), runs=20, at_most=1.03)


def compare(folder, experiments, scenario, runs, at_most):
    """Plays each experiment once over HTTP, and `runs` times in the simulator."""
    with serve(folder, env=KEYS) as server:
        started = time.monotonic()
        firsts = range(0, len(experiments), AT_ONCE)
        served = np.concatenate([play(server, experiments[at : at + AT_ONCE], scenario, at) for at in firsts])
        speed = len(experiments) * scenario.decisions / (time.monotonic() - started)
    config, rng = LearnerConfig(Policy("tuned_thompson")), np.random.default_rng(0)
    simulated = np.concatenate(
        [simulate(each, config, runs, rng, analyse=False).regret for each in by_size(experiments, scenario)]
    ).reshape(-1, runs)
    # The experiments are the same on both sides, so only the spread within each one is noise.
    error = (simulated.var(1, ddof=1).mean() / len(experiments)) ** 0.5
    for label, regret, its_error in (
        (f"over HTTP, {speed:,.0f} decisions a second", served, error),
        ("simulated", simulated, error / runs**0.5),
    ):
        print(f"  {label}: regret {regret.mean():.1f} ± {its_error:.1f}, median {np.median(regret):.1f}")
    ratio("regret over HTTP to the simulator's", served.mean() / simulated.mean(), at_most=at_most)


def play(server, experiments, scenario, first):
    """Runs the experiments side by side, numbered from `first`, and returns the regret of each."""
    rates = np.zeros((len(experiments), max(len(each.names) for each in experiments)))
    requests = []
    for row, each in enumerate(experiments):
        name, count = f"test{first + row}", len(each.names)
        server.post("/admin/experiments", {"name": name, "variants": [str(slot) for slot in range(count)]})
        requests.append({"experiment": name})
        rates[row, :count] = each.overall
    requests *= EACH_IN_A_BATCH
    rows = np.arange(len(requests)) % len(experiments)

    def play_batch(start):
        decisions = server.post("/choose/batch", {"requests": requests})["results"]
        assert all(each["counted"] for each in decisions)
        chances = scenario.chances(rates, start)
        own = chances[rows, [int(each["variant"]) for each in decisions]]
        won = np.flatnonzero(np.random.default_rng([first, start]).random(len(own)) < own)
        if rewards := [{"decision_id": decisions[at]["decision_id"]} for at in won]:
            server.post("/reward/batch", {"requests": rewards})
        return np.bincount(rows, chances.max(1)[rows] - own)

    with ThreadPoolExecutor(CALLERS) as callers:
        return sum(callers.map(play_batch, range(0, scenario.decisions, EACH_IN_A_BATCH)))
