"""Which of an experiment's variants and segments a page shows, in what colour, and on what scale."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple, Self

import msgspec

from whicharm.model import payloads
from whicharm.model.metric import Metric
from whicharm.reports.comparisons import Comparison
from whicharm.reports.features import PROBABLY
from whicharm.reports.metrics import MetricReport
from whicharm.reports.reader import ExperimentDetail
from whicharm.reports.variants import VariantReport
from whicharm.web.dashboard.words import Units

_COLOURS = 7
_ROWS = 20
_SEGMENTS = 6


class Scale(NamedTuple):
    """The axis on which a table's intervals are drawn as bars."""

    low: float
    high: float

    @classmethod
    def around(cls, intervals: Iterable[tuple[float, float]], values: list[float]) -> Self:
        """Returns a scale that covers the values and their intervals, but clips unusually wide intervals."""
        lows, highs = zip(*(list(intervals) or [(0.0, 1.0)]), strict=True)
        reach = median(high - low for low, high in zip(lows, highs, strict=True))
        lowest, highest = min(values, default=0) - reach, max(values, default=1) + reach
        return cls(max(min(lows), lowest), min(max(highs), highest))

    def at(self, value: float) -> str:
        return f"{min(max((value - self.low) / (self.high - self.low or 1), 0), 1):.1%}"


class Compared:
    """One metric's comparisons of the `listed` variants. `against[name]` holds those versus that variant."""

    def __init__(self, metric: Metric, comparisons: list[Comparison], listed: set[str], control: str) -> None:
        self._is_higher = metric.direction == "higher"
        pairs = [
            pair
            for pair in comparisons
            # An interval as wide as the whole range says nothing.
            if pair.variant in listed and pair.interval and pair.interval[1] - pair.interval[0] < metric.span
        ]
        self.scale = Scale.around(
            (pair.interval for pair in pairs if pair.interval), [0, *(pair.difference or 0 for pair in pairs)]
        )
        self.against: defaultdict[str, list[Comparison]] = defaultdict(list)
        for pair in pairs:
            # The control against the leader only mirrors the leader against the control.
            if pair.variant != control:
                self.against[pair.versus].append(pair)
        for group in self.against.values():
            group.sort(key=lambda pair: pair.difference or 0, reverse=self._is_higher)

    def is_worse(self, pair: Comparison) -> bool:
        low, high = pair.interval or (0, 0)
        return high < 0 if self._is_higher else low > 0


class ShownMetric:
    def __init__(self, metric: Metric, results: MetricReport, listed: list[str], control: str) -> None:
        self.metric, self.results, self.units = metric, results, Units(metric)
        by_name = {variant.name: variant for variant in results.variants}
        self.variants = [by_name[name] for name in listed]
        self.compared = Compared(metric, results.comparisons, set(listed), control)
        self.against_control = {pair.variant: pair for pair in self.compared.against[control]}


class Shown:
    """What an experiment's page lists: its top variants, segments and pairs, or all with `everything`."""

    def __init__(self, detail: ExperimentDetail, everything: bool) -> None:
        report, definition = detail.report, detail.experiment.definition
        self.control = definition.variants[detail.experiment.control].name
        key_names = (report.verdict.leader, definition.winner, self.control)
        ranked = sorted(
            report.variants,
            key=lambda arm: (arm.name not in key_names, -arm.trials - arm.allocation * report.trials),
        )
        best = sorted(
            report.variants, key=lambda arm: (not arm.enabled, -(arm.probability_best or 0), -arm.trials)
        )
        kept = sorted(best, key=lambda arm: arm.name not in key_names)[: None if everything else _ROWS]
        listed = {arm.name for arm in kept}
        coloured = {arm.name for arm in ranked[:_COLOURS]}
        # A short list keeps the definition's order, so that its rows stay put as the page refreshes.
        self.variants = [
            arm for arm in (best if len(best) > _ROWS else report.variants) if arm.name in listed
        ]
        self.segment_rows = None if everything else _ROWS
        self.charted = [arm for arm in report.variants if arm.name in coloured]
        by_size = sorted(report.segments, key=lambda segment: -segment.trials)
        largest = by_size[: None if everything else _SEGMENTS]
        self.segments = [segment for segment in report.segments if segment in largest]
        telling = (feature for feature in report.features if feature.matters_at(PROBABLY))
        self.telling_features = sorted(telling, key=lambda feature: -(feature.matters or 0))
        pairs = [pair for pair in report.preferences if pair.is_ahead]
        pairs.sort(key=lambda pair: -(pair.wins + pair.ties + pair.losses))
        self.preferences = pairs[: None if everything else _ROWS]
        self._tones = {arm.name: str(tone) for tone, arm in enumerate(self.charted)}
        self.payloads = {
            arm.name: _payload_text(arm.payload)
            for arm in definition.variants
            if arm.name in listed and arm.payload != payloads.NULL
        }
        self.rate_scale = Scale.around(
            (arm.interval for arm in self.variants if arm.interval),
            [arm.rate for arm in self.variants if arm.rate is not None],
        )
        self.parted = _most_parted(self.variants)
        self.compared = Compared(detail.experiment.metric, report.verdict.comparisons, listed, self.control)
        self.metrics = [
            ShownMetric(metric, results, [arm.name for arm in self.variants], self.control)
            for metric, results in zip(detail.experiment.metrics[1:], report.metrics, strict=True)
        ]

    def tone(self, name: str) -> str:
        return self._tones.get(name, "other")


def _most_parted(variants: list[VariantReport]) -> VariantReport | None:
    """Returns the variant whose observed rate most strays from its interval (distance × trials), or None."""

    def excess(variant: VariantReport) -> float:
        if variant.interval is None or variant.observed_rate is None:
            return 0
        low, high = variant.interval
        return max(low - variant.observed_rate, variant.observed_rate - high) * variant.trials

    most = max(variants, key=excess)
    return most if excess(most) > 0 else None


def _payload_text(payload: msgspec.Raw) -> str:
    text = bytes(payload).decode()
    return msgspec.json.decode(text, type=str) if text.startswith('"') else text
