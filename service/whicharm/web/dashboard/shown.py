"""Which of an experiment's variants and segments a page shows, in what colour, and on what scale."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple, Self

import msgspec

from whicharm.inference.group_table import BreakdownGroup, GroupVariant
from whicharm.model import payloads
from whicharm.model.metric import Metric
from whicharm.reports.comparisons import Comparison
from whicharm.reports.features import PROBABLY
from whicharm.reports.metrics import MetricVariant
from whicharm.reports.proof import Proof
from whicharm.reports.reader import ExperimentDetail
from whicharm.reports.variants import VariantReport
from whicharm.web.dashboard.words import Units, lift

_COLOURS = 7
_ROWS = 20
_SEGMENTS = 6
_BREAKDOWNS = 4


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


class Lead(NamedTuple):
    """A variant against another: its lift or, where there is none, its difference."""

    variant: str
    estimate: str
    interval: str  # empty while there is none
    result: str  # "better" or "worse" once that is proven, else "unproven"

    @classmethod
    def of_lift(
        cls, name: str, source: Comparison | VariantReport | GroupVariant, result: str = "unproven"
    ) -> Self:
        return cls(name, lift(source.lift), " to ".join(map(lift, source.lift_interval or ())), result)


class ShownMetric:
    """One metric's figures. `leads[versus][name]` sets a `listed` variant against the control or leader."""

    def __init__(
        self,
        metric: Metric,
        variants: Sequence[VariantReport | MetricVariant],
        comparisons: list[Comparison],
        proof: Proof,
        listed: list[str],
    ) -> None:
        by_name = {variant.name: variant for variant in variants}
        self.metric, self.proof, self.units = metric, proof, Units(metric, variants)
        self.variants = [by_name[name] for name in listed]
        self.leads: defaultdict[str, dict[str, Lead]] = defaultdict(dict)
        places = {name: place for place, name in enumerate(listed)}
        pairs = (pair for pair in comparisons if pair.variant in places)
        for pair in sorted(pairs, key=lambda pair: places[pair.variant]):
            if lead := self._lead(pair):
                self.leads[pair.versus][pair.variant] = lead

    def _lead(self, pair: Comparison) -> Lead | None:
        result, write = self.proof.result(pair.variant, pair.versus), self.units.difference
        if pair.lift is not None:
            return Lead.of_lift(pair.variant, pair, result)
        if pair.difference is None:
            return None
        return Lead(
            pair.variant, write(pair.difference), " to ".join(map(write, pair.interval or ())), result
        )


class Shown:
    """What an experiment's page lists: its top variants, segments and pairs, or all with `everything`."""

    def __init__(self, detail: ExperimentDetail, everything: bool) -> None:
        report, definition = detail.report, detail.experiment.definition
        self.control = detail.experiment.variants[detail.experiment.control].name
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
        differing_first = sorted(report.breakdowns, key=lambda breakdown: not breakdown.differs)
        self.breakdowns = differing_first[: None if everything else _BREAKDOWNS]
        self._in_groups = listed if everything else coloured
        self.has_more_breakdowns = len(self.breakdowns) < len(differing_first) or listed > self._in_groups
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
        names, metrics = [arm.name for arm in self.variants], detail.experiment.metrics
        self.main = ShownMetric(
            metrics[0], report.variants, report.verdict.comparisons, detail.proofs[0], names
        )
        self.metrics = [
            (ShownMetric(metric, results.variants, results.comparisons, proof, names), results)
            for metric, results, proof in zip(metrics[1:], report.metrics, detail.proofs[1:], strict=True)
        ]
        # A lift over the control stands beside its rate, but a duel has none. The control against the leader
        # would only mirror the leader against the control.
        self.other_leads = {
            versus: rows
            for versus, leads in sorted(self.main.leads.items(), key=lambda item: item[0] != self.control)
            if (versus != self.control or detail.experiment.is_duel)
            and (rows := [each for each in leads.values() if each.interval and each.variant != self.control])
        }

    def in_group(self, group: BreakdownGroup) -> list[GroupVariant]:
        return [variant for variant in group.variants if variant.name in self._in_groups]

    def lift_in_segment(self, variant: VariantReport | GroupVariant) -> Lead | None:
        return None if variant.lift is None else Lead.of_lift(variant.name, variant)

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
