"""Formats numbers, times and messages for the dashboard."""

import re
from collections.abc import Sequence
from datetime import datetime

import msgspec
from markupsafe import Markup, escape

from whicharm.model.clock import in_minutes, in_words, to_ms
from whicharm.model.metric import Metric
from whicharm.reports.metrics import MetricVariant
from whicharm.reports.rate_format import is_share, rate_format
from whicharm.reports.variants import VariantReport

NOTHING = "–"


class Units:
    """Formats a metric's rates: as percentages if they are shares, and otherwise as plain numbers."""

    def __init__(self, metric: Metric, variants: Sequence[VariantReport | MetricVariant]) -> None:
        self.is_share = is_share(metric)
        self.rate_name = "Rate" if self.is_share else "Mean per event" if metric.is_mean else "Mean reward"
        self.rewarded_name = "With an event" if metric.is_mean else "Rewarded"
        self.axis_format = ".2~%" if self.is_share else ",.4~r"  # in d3's notation, for charts
        self._format = rate_format(metric, variants)

    def rate(self, value: float | None) -> str:
        return NOTHING if value is None else format(value, self._format).replace("-", "−")

    def between(self, interval: tuple[float, float] | None) -> str:
        return NOTHING if interval is None else " to ".join(map(self.rate, interval))

    def difference(self, value: float) -> str:
        return format(value, f"+{self._format}").replace("%", "\N{NO-BREAK SPACE}pt").replace("-", "−")


def amount(value: float, signed: bool = False) -> str:
    return f"{value:{'+' * signed},.{0 if abs(value) >= 100 else 1}f}".removesuffix(".0").replace("-", "−")


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def lift(share: float | None) -> str:
    return NOTHING if share is None else f"{share:+,.1%}".replace("-", "−")


def chance(share: float | None) -> str:
    """Formats a probability, never as 100%, which would read as a verdict."""
    return NOTHING if share is None else ">99%" if share > 0.99 else "<1%" if share < 0.01 else f"{share:.0%}"


def moment(time: datetime | int) -> str:
    """Formats a datetime, or milliseconds since 1970, as a UTC time to the minute."""
    return in_minutes(time if isinstance(time, int) else to_ms(time))


def ticks(text: str) -> Markup:
    """Renders a message as HTML: `backticked` words become code, and “quoted” names are isolated by <bdi>."""

    def marked(match: re.Match[str]) -> str:
        return f"<code>{match[1]}</code>" if match[1] else f"“<bdi>{match[2]}</bdi>”"

    return Markup(re.sub(r"`([\w:\[\]. -]+)`|“([^”]+)”", marked, str(escape(text))))


def name(text: str, most: int = 300) -> Markup:
    """Renders a user-chosen name as HTML, cut to `most` characters by dropping its middle."""
    short = text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 + 1 :]}"
    return Markup("<bdi>{}</bdi>").format(short)


def exact(value: float) -> str:
    return f"{value:,.12g}".replace("-", "−")


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


_OWN_FILTERS = (amount, chance, exact, lift, moment, name, percent, ticks)
FILTERS = {each.__name__: each for each in _OWN_FILTERS} | {"duration": in_words, "json": as_json}
