"""Sums what each variant would have earned over the pooled rate, by inverse-probability weights."""

import numpy as np

from whicharm.policies import Floats
from whicharm.stats.sums import Sums

# Trials that are weighted for delay can be a tiny share of their period's.
_LEAST_SHARE = 1e-4


def advantage_sums(periods: Sums, inverse: Floats | None = None) -> Floats:
    """Returns each variant's advantage Σ(r − c)/p, and its Σ(r − c)², where c is the period's pooled rate.

    The periods' arrays are (periods, ..., K), and their first axis is summed. `inverse` has their Σ1/p and
    Σr/p. Where those were not kept, as in Redis, a variant's share of the period stands in for p. That is too
    harsh on a rare variant to use throughout: its good luck brings trials that dilute it.
    """
    trials = np.maximum(periods.trials.sum(-1, keepdims=True), 1e-9)
    pooled = periods.total.sum(-1, keepdims=True) / np.maximum(trials, 1)
    first, second = periods.residuals(pooled)
    advantages = first / np.maximum(periods.trials / trials, _LEAST_SHARE)
    if inverse is not None and len(inverse):
        weights, total = inverse
        advantages = np.where(weights.any(-1, keepdims=True), total - pooled * weights, advantages)
    return np.array([advantages.sum(0), second.sum(0)])


def standardised(sums: Floats) -> Floats:
    advantages, squares = sums
    return np.asarray(advantages / np.sqrt(1 + squares.sum(-1, keepdims=True)))
