"""Advantages: what each variant would have earned above the pooled rate, by inverse-probability weighting."""

import numpy as np

from whicharm.policies import Floats
from whicharm.stats.sums import Sums

# Trials that are weighted for delay can be a tiny share of their period's.
_LEAST_SHARE = 1e-4


def advantage_sums(periods: Sums, inverse: Floats | None = None) -> Floats:
    """Returns each variant's advantage Σ(r − c)/p, stacked on its Σ(r − c)², both summed over the periods.

    r is a trial's reward, p its probability and c its period's pooled rate. `periods` is (periods, ..., K),
    and `inverse` has each period's Σ1/p and Σr/p. Without them, p is the variant's share of the period. That
    is only a fallback: it underrates a rare variant, whose good luck brings it more trials.
    """
    trials = np.maximum(periods.trials.sum(-1, keepdims=True), 1e-9)
    pooled = periods.total.sum(-1, keepdims=True) / np.maximum(trials, 1)
    first, second = periods.residuals(pooled)
    advantages = first / np.maximum(periods.trials / trials, _LEAST_SHARE)
    if inverse is not None and len(inverse):
        weights, total = inverse
        advantages = np.where(weights.any(-1, keepdims=True), total - pooled * weights, advantages)
    return np.array([advantages.sum(0), second.sum(0)])


def standardised(sums: Floats, span: Floats | float) -> Floats:
    """Returns the advantages in units of the noise, which includes one imagined residual of `span`."""
    advantages, squares = sums
    return np.asarray(advantages / np.sqrt(span**2 + squares.sum(-1, keepdims=True)))
