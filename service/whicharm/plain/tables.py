"""An experiment's results as tables. All have one form: counts, a rate, and a change against the control."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

from whicharm.inference.group_table import Breakdown, GroupVariant
from whicharm.model.metric import Metric
from whicharm.plain import headings, numbers
from whicharm.plain.findings import is_caught
from whicharm.plain.labels import Caption
from whicharm.plain.numbers import NOTHING, Units, amount, several
from whicharm.reports.comparisons import Comparison
from whicharm.reports.metrics import MetricReport, MetricVariant
from whicharm.reports.proof import Proof
from whicharm.reports.reader import ExperimentDetail
from whicharm.reports.variants import SegmentReport, VariantReport

_Named = TypeVar("_Named", VariantReport, MetricVariant, GroupVariant)
_Counted = VariantReport | MetricVariant

_ADJUSTED = "Rates are adjusted for luck and timing, so they can differ from the plain averages."
_FOR_EVERYONE = "Each rate is what the variant would get if everyone saw it, and so not its plain average."
_CONFIDENCE = "Ranges hold with 95% confidence."
# Where the control has few conversions, a lift's range can end in the hundreds of thousands of percent.
_VAST_LIFT = 10


class Mark(NamedTuple):
    """A few words beside a variant's name."""

    words: str
    tone: Literal["", "good", "bad", "warn"] = ""  # good and bad are of the row's own change


class Change(NamedTuple):
    """A variant against another: its lift or, where there is none, its difference."""

    estimate: float
    interval: tuple[float, float] | None
    write: Callable[[float], str]

    @property
    def is_lift(self) -> bool:
        return self.write is numbers.lift

    @property
    def text(self) -> str:
        return self.write(self.estimate)

    @property
    def range(self) -> str:
        if self.interval is None:
            return ""
        low, high = self.interval
        if self.write in (numbers.lift, numbers.points):
            # Rounded outwards, so that it never claims more than the advice's "at least".
            low, high = math.floor(round(1000 * low, 6)) / 1000, math.ceil(round(1000 * high, 6)) / 1000
        if self.is_lift and self.estimate < _VAST_LIFT < high:
            return f"{self.write(low)} to over {_VAST_LIFT:+,.0%}"
        return f"{self.write(low)} to {self.write(high)}".replace(" points", "")


class Row(NamedTuple):
    name: str
    title: str
    figures: list[str]
    change: Change | None
    mark: Mark | None
    is_control: bool


class Group(NamedTuple):
    title: str  # empty in a table of one group
    rows: list[Row]


class Table(NamedTuple):
    title: str
    notes: list[str]
    columns: list[Caption]  # one for each of a row's figures
    change: Caption
    is_lower_better: bool | None  # None if that differs by row
    groups: list[Group]
    is_folded: bool = False  # its title says all that most readers need


class Tables:
    """The tables of the variants `names`, in that order."""

    def __init__(self, detail: ExperimentDetail, names: Sequence[str]) -> None:
        self._detail, self._names = detail, names
        self._experiment, self._report = detail.experiment, detail.report
        roster = detail.experiment.roster
        self._control = roster.names[roster.control]
        self._titles = dict(zip(roster.names, roster.titles, strict=True))
        self._enabled = {variant.name for variant in roster.variants if variant.enabled}
        self.units = Units(detail.experiment.metric, detail.report.variants)

    def main(self) -> Table:
        report, metric, proof = self._report, self._experiment.metric, self._detail.proofs[0]
        if self._experiment.is_duel:
            return self._duel()
        changes = self._changes(report.verdict.comparisons, self._control, self.units)
        rows = [
            self._row(
                each.name, _figures(each, metric, self.units), changes, self._main_mark(each.name, changes)
            )
            for each in self._in_order(report.variants)
        ]
        has_features = bool(self._experiment.definition.features)
        notes = [self._harm(), _direction(metric), proof.reach]
        notes += [_FOR_EVERYONE if has_features else _ADJUSTED, _CONFIDENCE] * (report.trials > 0)
        table = _table("Results", notes, metric, changes, [Group("", rows)])
        if has_features:  # each variant then gets those whom it suits, so its plain average is far higher
            rate = table.columns[-1]
            table.columns[-1] = Caption(f"{rate.text} if all got it", rate.hint)
        return table

    def further(self) -> list[Table]:
        """Returns a table for each further metric, the guardrails first."""
        metrics = zip(
            self._experiment.metrics[1:], self._report.metrics, self._detail.proofs[1:], strict=True
        )
        return [self._further(*each) for each in sorted(metrics, key=lambda each: not each[0].is_guardrail)]

    def segments(self, segments: Sequence[SegmentReport]) -> Table:
        metric, groups = self._experiment.metric, []
        for segment in segments:
            changes, variants = _lifts(segment.variants), self._in_order(segment.variants)
            figures = (
                [*_figures(each, metric, self.units), numbers.percent(each.allocation)] for each in variants
            )
            rows = [self._row(each.name, own, changes) for each, own in zip(variants, figures, strict=True)]
            groups.append(Group(segment.name, rows))
        table = _table("By segment", ["Each segment is shown alone, and proves nothing."], metric, {}, groups)
        return table._replace(columns=[*table.columns, headings.SHARE_NOW])

    def breakdown(self, breakdown: Breakdown) -> Table:
        metric, is_duel, groups = self._experiment.metric, self._experiment.is_duel, []
        for group in breakdown.groups:
            # A duel's rate here is the share of wins against the control.
            leads = {
                each.name: Change(2 * each.rate - 1, None, numbers.points)
                for each in group.variants
                if each.rate is not None
            }
            changes = leads if is_duel else _lifts(group.variants)
            rows = [
                self._row(each.name, [] if is_duel else [self.units.rate(each.rate)], changes)
                for each in self._in_order(group.variants)
            ]
            groups.append(Group(f"{group.name} ({several(group.trials, 'visitor')})", rows))
        finding = (
            "the groups differ"
            if breakdown.differs
            else "no clear difference"
            if groups
            else "too few visitors so far"
        )
        notes = ["Any group that stands out may do so by luck."] * (bool(groups) and not breakdown.differs)
        notes += [f"It covers the visitors since {breakdown.since:%Y-%m-%d}."] if breakdown.since else []
        columns, change = ([], headings.LEAD) if is_duel else ([headings.rate(metric)], headings.change(True))
        title, is_lower = f"By {breakdown.name}: {finding}", metric.direction == "lower"
        return Table(title, notes, columns, change, is_lower, groups, is_folded=not breakdown.differs)

    def against_the_leader(self) -> Table | None:
        """Returns the comparisons that the main table lacks, if there are any."""
        leader, proof = self._report.verdict.leader, self._detail.proofs[0]
        if leader is None or leader == self._control:
            return None
        changes = self._changes(self._report.verdict.comparisons, leader, self.units)
        rows = [
            self._row(name, [], changes, self._result(proof, name, leader, changes))
            for name in self._names
            if name in changes and name != self._control
        ]
        title, is_lower = f"Against “{self._titles[leader]}”", self._experiment.metric.direction == "lower"
        change = Caption(title, "As in the results, but against the variant that is ahead.")
        return Table(title, [], [], change, is_lower, [Group("", rows)]) if rows else None

    def _duel(self) -> Table:
        report, rows = self._report, []
        changes = self._changes(report.verdict.comparisons, self._control, self.units)
        for name in self._names:
            pairs = {pair.rival: pair for pair in report.preferences if pair.variant == name}
            answers = sum(pair.answers for pair in pairs.values())
            record = pairs[self._control].record if self._control in pairs else NOTHING
            rows.append(self._row(name, [amount(answers), record], changes, self._main_mark(name, changes)))
        alone, answered = self._detail.shown_alone, report.reward_statuses["counted"]
        note = f"{several(report.trials - alone, 'visitor')} saw two variants, and {answered:,} answered."
        note += f" Another {alone:,} were shown just one, usually the best so far." * (alone > 0)
        notes = list(filter(None, [note, self._detail.proofs[0].reach, _CONFIDENCE]))
        return Table(
            "Results", notes, [headings.ANSWERS, headings.RECORD], headings.LEAD, False, [Group("", rows)]
        )

    def _harm(self) -> str:
        """Returns a sentence with the rates behind the first harm that a guardrail has found, or ""."""
        for metric, results in zip(self._experiment.metrics[1:], self._report.metrics, strict=True):
            if results.harmed:
                name, units = results.harmed[0], Units(metric, results.variants)
                rates = {each.name: units.rate(each.rate) for each in results.variants}
                return (
                    f"{headings.rate(metric).text}: {rates[name]} with “{self._titles[name]}”,"
                    f" and {rates[self._control]} with the control."
                )
        return ""

    def _further(self, metric: Metric, results: MetricReport, proof: Proof) -> Table:
        units, rows = Units(metric, results.variants), []
        changes = self._changes(results.comparisons, self._control, units)
        for variant in self._in_order(results.variants):
            name = variant.name
            mark = (
                _guardrail_mark(results, name)
                if metric.is_guardrail
                else self._result(proof, name, self._control, changes)
            )
            rows.append(
                self._row(
                    name, _figures(variant, metric, units), changes, None if name == self._control else mark
                )
            )
        title = f"{'Guardrail' if metric.is_guardrail else 'Metric'}: {metric.name}"
        notes = [_direction(metric), guardrail_rule(metric.tolerance), proof.reach]
        return _table(title, notes, metric, changes, [Group("", rows)])

    def _in_order(self, variants: Sequence[_Named]) -> list[_Named]:
        by_name = {variant.name: variant for variant in variants}
        return [by_name[name] for name in self._names if name in by_name]

    def _row(
        self, name: str, figures: list[str], changes: dict[str, Change], mark: Mark | None = None
    ) -> Row:
        is_control, change = name == self._control, changes.get(name)
        # With no reward on either side, a difference of 0 would read as a tie.
        is_empty = is_control or change is None or not (change.estimate or change.interval)
        return Row(name, self._titles[name], figures, None if is_empty else change, mark, is_control)

    def _changes(self, comparisons: list[Comparison], versus: str, units: Units) -> dict[str, Change]:
        write = numbers.points if self._experiment.is_duel else units.difference
        return {
            pair.variant: Change(pair.difference, pair.interval, write)
            if pair.lift is None
            else Change(pair.lift, pair.lift_interval, numbers.lift)
            for pair in comparisons
            if pair.versus == versus and pair.difference is not None
        }

    def _main_mark(self, name: str, changes: dict[str, Change]) -> Mark | None:
        detail, advice = self._detail, self._detail.advice
        if is_caught(detail, name):
            return Mark("harms a guardrail" if name in self._enabled else "stopped by a guardrail", "warn")
        if name not in self._enabled:
            return Mark("disabled")
        if advice.action == "ship" and name == advice.variant:
            return Mark("winner", "good" if self._is_healthy else "")
        mark = self._result(detail.proofs[0], name, self._control, changes)
        if mark and advice.action == "keep_running" and mark.words != "not proven":
            return Mark(f"{mark.words.removeprefix('proven ')} on average")
        return mark

    def _result(self, proof: Proof, name: str, versus: str, changes: dict[str, Change]) -> Mark | None:
        """Says what is proven. Green is only for a variant that could be shipped on that."""
        # With a half-life, a proof over the whole run does not say which variant is better now.
        if name not in changes or not self._experiment.is_lasting:
            return None
        if any(check.is_serious for check in self._report.health):
            return Mark("in doubt")
        match proof.result(name, versus):
            case "better":
                may_ship = self._is_healthy and name in self._enabled and name not in self._detail.holds
                return Mark("proven better", "good" if may_ship else "")
            case "worse":
                return Mark("proven worse", "bad")
        return Mark("not proven")

    @property
    def _is_healthy(self) -> bool:
        return all(check.ok for check in self._report.health)


def guardrail_rule(tolerance: float | None) -> str:
    """Returns a sentence on when a guardrail with this tolerance acts, or "" if there is none."""
    if tolerance is None:
        return ""
    by = f" by over {100 * tolerance:g}%" if tolerance else ""
    return f"A variant is stopped once it is shown to be worse than the control{by}."


def _table(
    title: str, notes: list[str], metric: Metric, changes: dict[str, Change], groups: list[Group]
) -> Table:
    columns = [headings.VISITORS, headings.count(metric), headings.rate(metric)]
    change = headings.change(is_lift=all(each.is_lift for each in changes.values()))
    return Table(title, list(filter(None, notes)), columns, change, metric.direction == "lower", groups)


def _figures(variant: _Counted, metric: Metric, units: Units) -> list[str]:
    # `rewarded` would count a reported 0 as a conversion.
    count = round((variant.observed_rate or 0) * variant.trials, 6) if metric.is_share else variant.rewarded
    return [amount(variant.trials), amount(count), units.rate(variant.rate)]


def _lifts(variants: Sequence[VariantReport | GroupVariant]) -> dict[str, Change]:
    return {
        each.name: Change(each.lift, each.lift_interval, numbers.lift)
        for each in variants
        if each.lift is not None
    }


def _direction(metric: Metric) -> str:
    return "Lower is better." if metric.direction == "lower" else ""


def _guardrail_mark(results: MetricReport, name: str) -> Mark:
    if name in (results.harmed or ()):
        return Mark("does harm", "bad")
    if name in (results.retracted or ()):
        return Mark("false alarm")
    return Mark("harm ruled out", "good") if name in (results.cleared or ()) else Mark("not clear yet")
