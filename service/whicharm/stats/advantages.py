"""Sums what each variant would have earned over the pooled rate, by inverse-probability weights.

A variant's share of a period's trials stands in for its probability, so the cohorts hold all that is needed.
"""

import numpy as np

from whicharm.policies import Floats
from whicharm.stats.sums import Sums

# Trials that are weighted for delay can be a tiny share of their period's.
_LEAST_SHARE = 1e-4


def advantage_sums(periods: Sums) -> Floats:
    """Returns Σ(r − c)/p, and each variant's part of Σ(r − c)², stacked. c is each period's pooled rate.

    The periods' arrays are (periods, ..., K), and their first axis is summed.
    """
    trials = np.maximum(periods.trials.sum(-1, keepdims=True), 1e-9)
    first, second = periods.residuals(periods.total.sum(-1, keepdims=True) / np.maximum(trials, 1))
    return np.array([(first / np.maximum(periods.trials / trials, _LEAST_SHARE)).sum(0), second.sum(0)])


def standardised(sums: Floats) -> Floats:
    advantages, squares = sums
    return np.asarray(advantages / np.sqrt(1 + squares.sum(-1, keepdims=True)))
