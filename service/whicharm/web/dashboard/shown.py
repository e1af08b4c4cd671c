"""Which of an experiment's variants and segments a page shows, in what colour, and on what scale."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple, Self

import msgspec

from whicharm.model import payloads
from whicharm.reports.reader import ExperimentDetail
from whicharm.reports.verdict import Comparison

_COLOURS = 7
_ROWS = 20
_SEGMENTS = 6


class Scale(NamedTuple):
    low: float
    high: float

    @classmethod
    def around(cls, intervals: Iterable[tuple[float, float]], values: list[float]) -> Self:
        """A barely tried variant's wide interval is cut off, or it would flatten all the others."""
        lows, highs = zip(*(list(intervals) or [(0.0, 1.0)]), strict=True)
        reach = median(high - low for low, high in zip(lows, highs, strict=True))
        return cls(
            max(min(lows), min(values, default=0) - reach), min(max(highs), max(values, default=1) + reach)
        )

    def at(self, value: float) -> str:
        return f"{min(max((value - self.low) / (self.high - self.low or 1), 0), 1):.1%}"


class Shown:
    def __init__(self, detail: ExperimentDetail, everything: bool) -> None:
        report, definition = detail.report, detail.experiment.definition
        self.control = definition.variants[detail.experiment.control].name
        key_names = (report.verdict.leader, definition.winner, self.control)
        ranked = sorted(
            report.variants,
            key=lambda each: (each.name not in key_names, -each.trials - each.allocation * report.trials),
        )
        listed, coloured = (
            {each.name for each in ranked[:most]} for most in (None if everything else _ROWS, _COLOURS)
        )
        # Kept in the definition's order, so that rows and colours stay put as the page refreshes.
        self.variants = [each for each in report.variants if each.name in listed]
        self.charted = [each for each in report.variants if each.name in coloured]
        largest = sorted(report.segments, key=lambda each: -each.trials)[: None if everything else _SEGMENTS]
        self.segments = [each for each in report.segments if each in largest]
        self._tones = {each.name: str(tone) for tone, each in enumerate(self.charted)}
        self.payloads = {
            each.name: _payload_text(each.payload)
            for each in definition.variants
            if each.name in listed and each.payload != payloads.NULL
        }
        self.rate_scale = Scale.around(
            (each.interval for each in self.variants if each.interval),
            [each.rate for each in self.variants if each.rate is not None],
        )
        compared = [
            each
            for each in report.verdict.comparisons
            # An interval as wide as the whole range says nothing.
            if each.variant in listed
            and each.interval
            and each.interval[1] - each.interval[0] < detail.experiment.metric.span
        ]
        self.difference_scale = Scale.around(
            [*(each.interval for each in compared if each.interval)],
            [0, *(each.difference or 0 for each in compared)],
        )
        self.comparisons: defaultdict[str, list[Comparison]] = defaultdict(list)
        for each in compared:
            # The control against the leader only mirrors the leader against the control.
            if each.variant != self.control:
                self.comparisons[each.versus].append(each)

    def tone(self, name: str) -> str:
        return self._tones.get(name, "other")


def _payload_text(payload: msgspec.Raw) -> str:
    text = bytes(payload).decode()
    return msgspec.json.decode(text, type=str) if text.startswith('"') else text
