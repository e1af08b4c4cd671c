"""Plays duels on known preferences, with the service's own rule and sequential test."""

from typing import NamedTuple

import numpy as np

from whicharm.inference.sequential_test import SequentialTest, next_checkpoint
from whicharm.learners.config import LearnerConfig
from whicharm.learners.duel import DuelLearner, pair_blocks
from whicharm.learners.learner import AllocationRequest, Knowledge
from whicharm.policies import Bools, Floats, Goal, Policy, epoch_length
from whicharm.stats.sums import Counts, Sums


class DuelRuns(NamedTuple):
    """Each array has a row for each run."""

    regret: Floats  # NaN unless some variant is at least as good as every other
    verdict_at: Floats  # duels until a winner was first named; infinite if none was
    wrong: Bools  # whether a variant that does not beat every other was ever named


def simulate_duels(
    preferences: Floats,
    decisions: int,
    runs: int,
    rng: np.random.Generator,
    policy: Policy,
    goal: Goal = "earn",
    first_bias: float = 0.0,
) -> DuelRuns:
    """`preferences` holds the chance that i is preferred to j, which being first raises by `first_bias`."""
    count = len(preferences)
    enabled, is_pair = np.ones(count, bool), ~np.eye(count, dtype=bool)
    is_winner, unbeaten = ((preferences > 0.5) | ~is_pair).all(-1), (preferences >= 0.5).all(-1)
    # Showing a variant costs as much as the best is preferred to it.
    gaps = preferences[unbeaten.argmax()] - 0.5 if unbeaten.any() else np.full(count, np.nan)
    counts, test = Counts(*np.zeros((4, runs, count, count))), SequentialTest(count, (runs,))
    result = DuelRuns(np.zeros(runs), np.full(runs, np.inf), np.zeros(runs, bool))
    config = LearnerConfig(policy, goal, rival_strata=range(count))
    done = epoch_end = 0
    while done < decisions:
        if done == epoch_end:
            epoch_end += epoch_length(done)
            allocation = DuelLearner(config, Knowledge(counts)).allocate(AllocationRequest(enabled)).arms
        checkpoint = next_checkpoint(test.judged_trials, count)
        end = min(epoch_end, checkpoint, decisions)
        shares = allocation.reshape(runs, -1)
        shown = rng.multinomial(end - done, shares / shares.sum(-1, keepdims=True)).reshape(allocation.shape)
        won = rng.binomial(shown * is_pair, np.clip(preferences + first_bias, 0, 1)).astype(float)
        added = Sums(shown * is_pair.astype(float), won, won)
        counts = Counts(*np.add(counts, np.array([shown, *added]).mT))
        result.regret[:] += (shown * (gaps[:, None] + gaps) / 2).sum((1, 2))
        for block in pair_blocks(added, shown.diagonal(0, 1, 2).astype(float)):
            test.add(block)
        if (done := end) == checkpoint:
            test.judge()
            named = test.winners(enabled)
            result.wrong[:] |= (named & ~is_winner).any(-1)
            result.verdict_at[named.any(-1) & np.isinf(result.verdict_at)] = done
    return result
