"""How the dashboard and the command line write a metric's rates."""

import math
from collections.abc import Sequence

from whicharm.model.metric import Metric
from whicharm.reports.metrics import MetricVariant
from whicharm.reports.variants import VariantReport

_MOST_DECIMALS = 12


def is_share(metric: Metric) -> bool:
    """Returns whether the metric's rates are shares of the trials, as for clicks, and not amounts."""
    return (metric.low, metric.high) == (0, 1) and not metric.is_mean


def rate_format(metric: Metric, variants: Sequence[VariantReport | MetricVariant]) -> str:
    """Returns a format for the variants' rates.

    An amount gets three figures of the largest rate, and enough to show the narrowest interval's width.
    """
    if is_share(metric):
        return ".2%"
    largest = max((abs(each.rate or 0) for each in variants), default=0) or 1
    widths = (each.interval[1] - each.interval[0] for each in variants if each.interval)
    step = min([largest / 100, *(width / 2 for width in widths if width > 0)])
    return f",.{min(max(-math.floor(math.log10(step)), 0), _MOST_DECIMALS)}f"
