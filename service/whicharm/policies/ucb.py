"""Index policies: UCB1 (Auer, Cesa-Bianchi, Fischer 2002), UCB(δ) and KL-UCB (Garivier, Cappé 2011).

All three share one form: a variant's index is the largest q with trials · divergence(mean, q) ≤ budget.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import xlog1py

from whicharm.policies.evidence import Evidence, Floats
from whicharm.policies.policy import Policy

Divergence = Callable[[Floats, Floats], Floats]

# Enough to narrow a bracket to the precision of a float.
BISECTIONS = 56


def indices(policy: Policy, evidence: Evidence) -> Floats | None:
    """Infinite for an untried variant; None for a policy that has no index."""
    if policy.name not in ("ucb1", "ucb", "kl_ucb"):
        return None
    tried = evidence.trials > 0
    means = _means(evidence)
    radius = _budget(policy, evidence.trials.sum(-1, keepdims=True)) / np.where(tried, evidence.trials, 1)
    index = _kl_index(means, radius) if policy.name == "kl_ucb" else means + np.sqrt(2 * radius)
    return np.where(tried, index, np.inf)


def weights(policy: Policy, evidence: Evidence, decisions: int) -> Floats:
    """How many of `decisions` each variant gets if they are made one by one with the means held still."""
    shape = evidence.trials.shape
    means = _means(evidence).reshape(-1, shape[-1])
    trials = evidence.trials.reshape(means.shape)
    untried = trials == 0
    left = np.maximum(decisions - untried.sum(-1, keepdims=True, dtype=float), 0)
    # The budget at the last decision is the one that settles where the counts end.
    budget = _budget(policy, trials.sum(-1, keepdims=True) + decisions - 1)
    divergence = _kl if policy.name == "kl_ucb" else _quadratic
    shared: Floats = untried + _fill(divergence, means, trials + untried, budget, left)
    return shared.reshape(shape)


def _fill(divergence: Divergence, means: Floats, trials: Floats, budget: Floats, decisions: Floats) -> Floats:
    """Bisect for the level to which `decisions` more trials bring the highest indices down."""

    def needed(level: Floats) -> Floats:
        distance = divergence(means, np.maximum(level, means))
        total = np.divide(budget, distance, out=np.full(means.shape, np.inf), where=distance > 0)
        more: Floats = np.minimum(np.maximum(np.ceil(total - trials), 0), decisions)
        return more

    low = means.max(-1, keepdims=True)
    # Above every index, KL-UCB's too, by Pinsker's inequality.
    high = (means + np.sqrt(2 * budget / trials)).max(-1, keepdims=True) + 1e-9
    for _ in range(BISECTIONS):
        level = (low + high) / 2
        excess = needed(level).sum(-1, keepdims=True) - decisions
        low = np.where(excess >= 0, level, low)
        high = np.where(excess <= 0, level, high)
        if not excess.any():
            break
    # What the two ends still disagree on is a tie.
    certain = needed(high)
    tied = needed(low) - certain
    spare = decisions - certain.sum(-1, keepdims=True)
    filled: Floats = certain + spare * tied / np.maximum(tied.sum(-1, keepdims=True), 1)
    return filled


def _means(evidence: Evidence) -> Floats:
    return np.minimum(evidence.successes / np.where(evidence.trials > 0, evidence.trials, 1), 1.0)


def _budget(policy: Policy, total_trials: Floats) -> Floats:
    if policy.delta is not None:
        return np.full(total_trials.shape, -math.log(policy.delta))
    if policy.horizon is not None:
        return np.full(total_trials.shape, 2 * math.log(policy.horizon))
    return np.log(np.maximum(total_trials, 1.0))


def _quadratic(mean: Floats, level: Floats) -> Floats:
    return (level - mean) ** 2 / 2


def _kl(mean: Floats, level: Floats) -> Floats:
    """Bernoulli KL for level ≥ mean, in a form that keeps its digits when the two are close."""
    gap = level - mean
    with np.errstate(divide="ignore", invalid="ignore"):
        inside = xlog1py(1 - mean, gap / (1 - level)) - mean * np.log1p(gap / np.maximum(mean, 1e-300))
    return np.where((level >= 1) & (gap > 0), np.inf, np.where(gap > 0, inside, 0.0))


def _kl_index(means: Floats, radius: Floats) -> Floats:
    low, high = means, np.minimum(means + np.sqrt(radius / 2), 1.0)
    for _ in range(BISECTIONS):
        level = (low + high) / 2
        within = _kl(means, level) <= radius
        low, high = np.where(within, level, low), np.where(within, high, level)
    return low
