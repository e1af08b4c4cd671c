"""Writes counts, rates, lifts and times."""

import math
from collections.abc import Sequence
from datetime import datetime

from whicharm.model.clock import in_minutes, to_ms
from whicharm.model.metric import Metric
from whicharm.reports.metrics import MetricVariant
from whicharm.reports.variants import VariantReport

NOTHING = "–"
_MOST_DECIMALS = 12


class Units:
    """Writes one metric's rates: as percentages if they are shares, and otherwise as plain numbers."""

    def __init__(self, metric: Metric, variants: Sequence[VariantReport | MetricVariant]) -> None:
        self._is_share = metric.is_share
        self._format = ".2%" if metric.is_share else f",.{_decimals(variants)}f"

    def rate(self, value: float | None) -> str:
        return NOTHING if value is None else _written(value, self._format)

    def difference(self, value: float) -> str:
        return points(value) if self._is_share else _written(value, f"+{self._format}")


def _decimals(variants: Sequence[VariantReport | MetricVariant]) -> int:
    """Returns enough for three figures of the largest rate, and to show the narrowest interval's width."""
    largest = max((abs(each.rate or 0) for each in variants), default=0) or 1
    widths = (each.interval[1] - each.interval[0] for each in variants if each.interval)
    step = min([largest / 100, *(width / 2 for width in widths if width > 0)])
    return min(max(-math.floor(math.log10(step)), 0), _MOST_DECIMALS)


def amount(value: float, signed: bool = False) -> str:
    return _written(value, f"{'+' * signed},.{0 if abs(value) >= 10 else 1}f").removesuffix(".0")


def several(count: int, noun: str) -> str:
    """Writes a count with its noun: "1 visitor", or "1,200 visitors"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def exact(value: float) -> str:
    return _written(value, ",.12g")


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def lift(share: float) -> str:
    return _written(share, "+,.1%")


def points(difference: float) -> str:
    """Writes a difference between two shares."""
    return f"{_written(100 * difference, '+.1f')} points"


def moment(time: datetime | int) -> str:
    """Writes a datetime, or milliseconds since 1970, as a UTC time to the minute."""
    return in_minutes(time if isinstance(time, int) else to_ms(time))


def _written(value: float, style: str) -> str:
    return format(value, style).replace("-", "−")
