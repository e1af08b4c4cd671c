import json

import numpy as np
import pytest
from click.testing import CliRunner

from whicharm.cli.main import main
from whicharm.learners.config import LearnerConfig
from whicharm.learners.duel import DuelLearner
from whicharm.learners.learner import AllocationRequest, Knowledge
from whicharm.offline.simulation.duels import DuelWorld
from whicharm.offline.simulation.simulator import Simulation
from whicharm.policies import Policy
from whicharm.stats.sums import Counts

RING = np.array([[0.5, 0.6, 0.6, 0.6], [0.4, 0.5, 0.9, 0.1], [0.4, 0.1, 0.5, 0.9], [0.4, 0.9, 0.1, 0.5]])
DEFAULT = Policy("tuned_thompson")


def play(preferences, decisions, runs, goal="earn", first_bias=0.0):
    config, rng = LearnerConfig(DEFAULT, goal), np.random.default_rng(0)
    return Simulation(DuelWorld(preferences, decisions, config, runs, rng, first_bias)).run()


def test_the_variant_that_beats_a_ring_is_found_cheaply():
    runs = play(RING, 10_000, 50)
    assert runs.regret.mean() < 40 and not runs.wrong.any()


def test_equals_rarely_get_a_winner_when_the_first_is_favoured():
    runs = play(np.full((2, 2), 0.5), 5000, 500, "decide", 0.3)
    assert runs.wrong.mean() <= 0.05


@pytest.mark.parametrize("seed", range(20))
def test_any_answers_give_symmetric_probabilities_among_those_on_offer(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(2, 21)
    wins = rng.integers(10 ** rng.integers(1, 9), size=(count, count)) * (1 - np.eye(count))
    offered = (rng.random(count) < 0.7) | (np.arange(count) == 0)
    counts = Counts(wins.T, wins.T, wins.T / 2, wins.T / 4, *[0 * wins] * 3)  # the first always won
    learner = DuelLearner(LearnerConfig(DEFAULT, rival_strata=range(count)), Knowledge(counts))
    pairs = learner.allocate(AllocationRequest(offered)).arms
    assert pairs.sum() == pytest.approx(1) and pairs == pytest.approx(pairs.T)
    assert ((pairs > 0) == np.outer(offered, offered))[~np.eye(count, dtype=bool)].all()


def simulate(*words):
    return CliRunner().invoke(main, ["simulate", "--runs", "20", "--decisions", "1000", *words])


def test_the_command_plays_duels():
    ours, even = json.loads(
        simulate("--preferences", "0.5,0.7", "--preferences", "0.3,0.5", "--json").stdout
    )["policies"]
    assert (even["regret"], even["correct"]) == (pytest.approx(100), 1)
    assert ours["regret"] < 30


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--preferences 0.5,0.7", "once for each"),
        ("--preferences 0.5,0.7 --preferences 0.7,0.5", "add up to 1"),
        ("--preferences 0.5,0.7 --preferences 0.3,0.5 --delay 0.1", "cannot go with"),
        ("--rates 0.1,0.2 --first-bias 0.1", "needs --preferences"),
    ],
)
def test_the_command_names_what_is_wrong(words, cause):
    result = simulate(*words.split())
    assert result.exit_code != 0 and cause in result.output
