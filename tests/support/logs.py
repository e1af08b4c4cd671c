"""Logs with a known truth, and the commands that read them."""

import json

import numpy as np
from click.testing import CliRunner

from whicharm.cli.main import main
from whicharm.learners.floors import with_floors
from whicharm.offline.evaluation.log import Log
from whicharm.policies import Evidence, Policy, epoch_length, propose


def logged(rates, rows, rng, policy="uniform"):
    rates = np.array(rates)
    successes, trials = np.zeros((2, len(rates)))
    parts = []
    while (done := int(trials.sum())) < rows:
        size = min(epoch_length(done), rows - done)
        allocation = with_floors(propose(Policy(policy), Evidence(successes, trials), size))
        variants = rng.choice(len(rates), size, p=allocation).astype(np.intc)
        rewards = (rng.random(size) < rates[variants]).astype(float)
        successes += np.bincount(variants, rewards, len(rates))
        trials += np.bincount(variants, minlength=len(rates))
        parts.append((variants, rewards, allocation[variants]))
    columns = map(np.concatenate, zip(*parts, strict=True))
    offered = np.ones((1, len(rates)), bool)
    names = [f"v{at}" for at in range(len(rates))]
    return Log(names, *columns, np.zeros(rows, np.intc), offered, ~offered, (0.0, 1.0))


def run(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def answer(*words):
    result = run(*words, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def refusal(*words):
    result = run(*words)
    assert result.exit_code != 0
    assert len(result.stderr.strip().splitlines()) == 1
    return result.stderr
