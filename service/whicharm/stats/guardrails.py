"""Tests whether a variant is worse than the control on a guardrail metric, by more than its tolerance."""

from typing import NamedTuple

import numpy as np

from whicharm.model.metric import Metric
from whicharm.policies import Bools
from whicharm.stats.sequential_test import SequentialTest

# Shared among an experiment's guardrails and variants.
FALSE_STOP_RATE = 0.05


class Harm(NamedTuple):
    """Each array is (..., K). Both are false for the control."""

    shown: Bools
    ruled_out: Bools


def harm(test: SequentialTest, metric: Metric, control: int, guardrails: int) -> Harm:
    """Reads the confidence sequence of variant − (1 ± tolerance) × control from the metric's test."""
    rows, tolerance = slice(control, control + 1), metric.tolerance or 0
    lead, variance, overlap, level = test.pairs.totals(rows)
    # The control's rate times the overlap, measured from the user's 0. It is negative where more is worse.
    level = level + overlap * metric.worst / metric.unit
    excess = lead - tolerance * np.abs(level)
    variance = variance * np.where(level < 0, 1 + tolerance, 1) ** 2
    alpha = FALSE_STOP_RATE / (guardrails * (test.variants - 1))
    margin = test.pairs.margin(variance, test.dispersion, alpha, rows)
    is_compared = (overlap > 0) & (np.arange(overlap.shape[-1]) != control)
    return Harm(*((is_compared & (side * excess > margin))[..., 0, :] for side in (1, -1)))
