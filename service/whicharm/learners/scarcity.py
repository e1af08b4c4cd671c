"""Adjusts a proposal for the variants that have had too few rewards for a policy to judge them."""

import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.policies import Bools, Floats, Proposal
from whicharm.stats.sums import Counts

# With amounts, a variant keeps an even share until it has had so many rewards, or else so many trials.
WARM_REWARDS, WARM_TRIALS = 20, 2000


def allow_for_scarcity(proposal: Proposal, config: LearnerConfig, counts: Counts, offered: Bools) -> Proposal:
    """Returns the proposal, adjusted by the `counts` of all segments together."""
    if not (config.policy.kind.learns and counts.trials.size):
        return proposal
    runs = counts.trials.shape[:-2]
    shape = (*runs, *[1] * (proposal.weights.ndim - len(runs) - 1), -1)  # alike for each segment or visitor
    if config.is_mean:
        return Proposal(proposal.weights / (1 + _events_missed(counts).reshape(shape)), proposal.floors)
    # Only rewards of 0 and ±1 equal their squares. Those are clicks, whose size is known from the start.
    has_amounts = counts.squares != np.abs(counts.total)
    if not has_amounts.any():
        return proposal
    is_warming = (has_amounts.any((-2, -1))[..., None] & _is_cold(counts)).reshape(shape) & offered
    even_share = 1 / offered.sum(-1, keepdims=True)
    return Proposal(proposal.weights, np.maximum(proposal.floors, is_warming * even_share))


def _is_cold(counts: Counts) -> Bools:
    """Marks the variants whose rewards may yet prove to be rare and far larger than any seen."""
    trials, total, squares = (each.sum(-2) for each in counts.sums)
    # total² / squares counts the rewards that are not 0, and fewer if one of them outweighs the rest.
    return np.asarray((total**2 <= WARM_REWARDS * squares) & (trials < WARM_TRIALS))


def _events_missed(counts: Counts) -> Floats:
    """Returns how many events a variant that has none should have had by now, and 0 for the others.

    Under a mean its trials teach nothing, so a policy would explore it for ever, with most of the traffic.
    """
    trials, events = counts.trials.sum(-2), counts.events.sum(-2)
    usual = np.minimum(events.sum(-1, keepdims=True) / np.maximum(trials.sum(-1, keepdims=True), 1), 1)
    return np.asarray(usual * trials * (events == 0))
