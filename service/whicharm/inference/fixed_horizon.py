"""The classic tests of a finished A/B test. Valid only if run once, at a sample size fixed in advance."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from whicharm.policies import Floats

ALPHA = 0.05
# A lift needs a positive control, and this keeps its square from vanishing.
_SMALLEST_BASE = 1e-100
# A split is uneven if one sample has over this many times the other's trials.
_UNEVEN = 1.5
Interval = tuple[float, float]


class Sample(NamedTuple):
    """One variant's outcomes, in the user's units."""

    trials: float = 0.0
    total: float = 0.0
    # Σ(x − mean)², since Σx² loses the spread of large amounts to rounding.
    deviations: float = 0.0

    @classmethod
    def of(cls, values: Floats) -> Self:
        if not len(values):
            return cls()
        return cls(float(len(values)), float(values.sum()), float(len(values) * values.var()))

    @classmethod
    def of_successes(cls, trials: float, successes: float) -> Self:
        return cls(trials, successes, successes * (1 - successes / trials) if trials else 0.0)

    @property
    def mean(self) -> float:
        return self.total / self.trials

    def merged(self, other: "Sample") -> "Sample":
        if not (self.trials and other.trials):
            return self if self.trials else other
        trials = self.trials + other.trials
        between = (self.mean - other.mean) ** 2 * self.trials * other.trials / trials
        return Sample(trials, self.total + other.total, self.deviations + other.deviations + between)


class Difference(NamedTuple):
    """A variant's mean less the control's. A figure is None where the data cannot give it."""

    difference: float
    interval: Interval | None = None
    lift: float | None = None
    lift_interval: Interval | None = None
    p_value: float | None = None


def two_proportions(variant: Sample, control: Sample) -> Difference:
    """Compares two rates by the pooled z-test, which is Pearson's χ² with no continuity correction.

    The intervals combine each rate's Wilson interval: Newcombe's method for the difference, and Donner and
    Zou's for the lift. Unlike Wald intervals, they contain only possible values.
    """
    pooled = (variant.total + control.total) / (variant.trials + control.trials)
    error = math.sqrt(pooled * (1 - pooled) * (1 / variant.trials + 1 / control.trials))
    if not error:
        return _difference(variant, control, (0, 0), 0, None)
    own, base = variant.mean, control.mean
    (own_low, own_high), (base_low, base_high) = _wilson(variant), _wilson(control)
    interval = (
        max(own - base - math.hypot(own - own_low, base_high - base), -1.0),
        min(own - base + math.hypot(own_high - own, base - base_low), 1.0),
    )
    p_value = 2 * float(special.ndtr(-abs(own - base) / error))
    if not base:
        return Difference(own - base, interval, p_value=p_value)
    least = _least_ratio(own, own_low, base, base_high)
    greatest = 1 / _least_ratio(base, base_low, own, own_high)
    return Difference(own - base, interval, (own - base) / base, (least - 1, greatest - 1), p_value)


def _wilson(sample: Sample) -> Interval:
    squared = float(special.ndtri(1 - ALPHA / 2)) ** 2
    margin = math.sqrt(squared * (sample.total * (1 - sample.mean) + squared / 4))
    centre, size = sample.total + squared / 2, sample.trials + squared
    return (centre - margin) / size, (centre + margin) / size


def _least_ratio(top: float, top_low: float, bottom: float, bottom_high: float) -> float:
    """Returns the lower confidence limit of top / bottom, from top's lower and bottom's upper limit."""
    if not top:
        return 0.0
    above, below = top_low * (2 * top - top_low), bottom_high * (2 * bottom - bottom_high)
    return above / (top * bottom + math.sqrt(max((top * bottom) ** 2 - above * below, 0)))


def welch(variant: Sample, control: Sample, shared: float = 0.0) -> Difference:
    """Returns Welch's t-test and its interval. At an uneven split, its error is at least that of Student's.

    `shared` is the variance of a further error that both means have. It leaves the difference as it is.
    """
    if min(variant.trials, control.trials) < 2:
        return _difference(variant, control, (0, 0), 0, None)
    own, base = _variances_of_means(variant, control)
    # Equal amounts leave a spread of rounding errors, which would prove any difference.
    if math.sqrt(own + base) <= 1e-14 * max(abs(variant.mean), abs(control.mean)):
        return _difference(variant, control, (0, 0), 0, None)
    share = own / (own + base)
    freedom = 1 / (share**2 / (variant.trials - 1) + (1 - share) ** 2 / (control.trials - 1))
    p_value = 2 * float(special.stdtr(freedom, -abs(variant.mean - control.mean) / math.sqrt(own + base)))
    quantile = float(special.stdtrit(freedom, 1 - ALPHA / 2))
    return _difference(variant, control, (own, base), quantile, p_value, shared)


def _variances_of_means(*samples: Sample) -> list[float]:
    """Returns them by each sample's own spread or, at an uneven split, by the pooled one if that gives more.

    A small sample of skewed amounts often lacks the few large ones, and is then both too low and too steady.
    At an even split the two ways give the same sum.
    """
    sizes = [each.trials for each in samples]
    own = [each.deviations / (each.trials - 1) / each.trials for each in samples]
    spread = sum(each.deviations for each in samples) / (sum(sizes) - len(sizes))
    pooled = [spread / size for size in sizes]
    return max(own, pooled, key=sum) if max(sizes) > _UNEVEN * min(sizes) else own


def _difference(
    variant: Sample,
    control: Sample,
    variances: tuple[float, float],
    quantile: float,
    p_value: float | None,
    shared: float = 0.0,
) -> Difference:
    """Returns the difference with a symmetric interval, and the lift with Fieller's interval.

    `variances` are those of the two means. `quantile` is the critical value, such as 1.96.
    """
    difference, (own, base) = variant.mean - control.mean, variances
    margin = quantile * math.sqrt(own + base)
    interval = (difference - margin, difference + margin) if margin else None
    if control.mean < _SMALLEST_BASE:
        return Difference(difference, interval, p_value=p_value)
    lift, lift_interval = difference / control.mean, None
    # Fieller's interval holds 0 exactly when the difference's does. It has no ends if the control may be 0.
    scale = (quantile / control.mean) ** 2
    if interval and (certainty := 1 - scale * (base + shared)) > 0:
        variance = own * certainty + (1 + lift) ** 2 * base + shared * (lift**2 - scale * base)
        centre, margin = 1 + lift - scale * shared, math.sqrt(scale * max(variance, 0))
        lift_interval = (centre - margin) / certainty - 1, (centre + margin) / certainty - 1
    return Difference(difference, interval, lift, lift_interval, p_value)


def holm(p_values: Sequence[float]) -> list[float]:
    """Returns Holm-adjusted p-values, in the order given. They control the family-wise error rate."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return [min(float(each), 1.0) for each in adjusted]


def independence_p_value(counts: Floats) -> float:
    """Returns the p-value of Pearson's χ² test that a table's rows are all in the same proportions."""
    expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    freedom = (counts.shape[0] - 1) * (counts.shape[1] - 1)
    return float(special.chdtrc(freedom, ((counts - expected) ** 2 / expected).sum()))


def split_p_value(trials: Floats, expected: Floats) -> float:
    """Returns the p-value of Pearson's χ² test of the variants' `trials` against the `expected` counts."""
    return float(special.chdtrc(len(trials) - 1, ((trials - expected) ** 2 / expected).sum()))
