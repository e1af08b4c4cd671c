"""Each variant's difference from another, and its lift, with intervals that hold however often they are read.

The estimates are those of the rates that a report shows. The intervals come from the sequential test, and are
stretched to hold the estimates.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np

from whicharm.inference.sequential_test import SequentialTest
from whicharm.model.metric import Metric
from whicharm.model.validation import means
from whicharm.policies import Bools, Floats
from whicharm.stats.sums import Ints

Lift = Annotated[float | None, means("`rate` over the control's `rate`, less 1, if that is positive.")]
LiftInterval = Annotated[tuple[float, float] | None, means("At 95%, however often it is read.")]
# An estimate and its interval. A plain tuple, since a report may hold several thousand.
Figure = tuple[float | None, tuple[float, float] | None]


class Bounded(NamedTuple):
    """Estimates with the ends of their intervals. NaN where there is none."""

    estimate: Floats
    low: Floats
    high: Floats


def figures(bounded: Bounded) -> list[Figure]:
    """Returns each slot's estimate and interval, with None for what is unknown."""
    return [
        (estimate if math.isfinite(estimate) else None, (low, high) if math.isfinite(high - low) else None)
        for estimate, low, high in zip(*((each + 0.0).tolist() for each in bounded), strict=True)
    ]


class Lifts(NamedTuple):
    """Each variant against one other, in the user's units. Arrays are (..., K)."""

    difference: Bounded
    lift: Bounded
    horizon: Ints  # as in `Contrast`
    is_whole: Bools


@np.errstate(divide="ignore", invalid="ignore")
def lifts_over(
    versus: int,
    test: SequentialTest,
    metric: Metric,
    rates: Floats | None,
    segment: int | None = None,
    observed: Floats | None = None,
) -> Lifts:
    """Compares every variant with the one in the slot `versus`.

    `rates` are the variants' rates as excess, NaN where they have none. Without them, as in a duel, the
    difference is the test's own, and there is no lift. `observed` are the plain means, with no prior.
    """
    contrast = test.against_all(versus, segment)
    # Where rewards come only after the horizon, it says nothing of them.
    has_outcomes = (contrast.seen_span > 0) & (contrast.is_whole | (contrast.outcomes_a_trial > 0))
    margin = np.where(has_outcomes, contrast.margin(test.alpha), np.nan)
    control, variant = metric.from_excess(contrast.own), metric.from_excess(contrast.other)
    trials = test.trials if segment is None else test.pairs.trials[0, segment]
    is_apart = (contrast.horizon < 0) & (trials > 0) & (trials[..., versus, None] > 0)
    shown = np.where(is_apart, np.nan, variant if rates is None else metric.from_excess(rates))
    base = control if rates is None else metric.from_excess(rates[..., versus, None])

    # A proof stands even if later trials are less clear.
    proven = metric.sign * (test.proven[..., versus] - test.proven[..., versus, :]) * (segment is None)
    span = contrast.seen_span
    low, high = (np.clip(variant - control + side * margin, -span, span) for side in (-1, 1))
    difference = _holding(shown - base, low, high, proven)

    lowest = np.minimum(*(metric.from_excess(np.asarray(end)) for end in test.extremes))[..., None]
    low, high = np.where(
        lowest >= 0, _ratio_interval(variant, control, margin), (low / control, high / control)
    )
    # Only a rate above 0 has shares, and a prior alone must not put it there.
    seen_base = base if observed is None else metric.from_excess(observed[..., versus, None])
    has_lift = (rates is not None) & (np.minimum(base, seen_base) > 1e-9 * contrast.seen_span)
    least_lift = np.maximum(proven / control, np.where(lowest >= 0, -1, -np.inf))
    lift = _holding(np.where(has_lift, shown / base - 1, np.nan), low, high, least_lift)
    return Lifts(difference, lift, contrast.horizon, contrast.is_whole)


def _ratio_interval(variant: Floats, control: Floats, margin: Floats) -> tuple[Floats, Floats]:
    """Returns the lifts L for which (variant − (1 + L) control)² ≤ (1 + L) margin², as in Fieller's method.

    That is for rewards of 0 or more. It excludes 0 exactly when the difference's interval does.
    """
    root = margin + np.sqrt(margin**2 + 4 * np.maximum(variant * control, 0))
    return (2 * variant / root) ** 2 - 1, (root / (2 * control)) ** 2 - 1


def _holding(estimate: Floats, low: Floats, high: Floats, proven: Floats) -> Bounded:
    """Returns an interval that holds the estimate, and stays on the side of any `proven` bound."""
    low = np.where((proven > 0) & (low <= 0), proven, low)
    high = np.where((proven < 0) & (high >= 0), proven, high)
    return Bounded(estimate, np.minimum(low, estimate), np.maximum(high, estimate))
