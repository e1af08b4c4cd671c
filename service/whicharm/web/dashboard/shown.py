"""What an experiment's page shows: which tables, with which variants, in what colours and on what scale."""

from statistics import median
from typing import NamedTuple, Self

import msgspec

from whicharm.model import payloads
from whicharm.plain import listing
from whicharm.plain.earnings import earnings
from whicharm.plain.findings import feature_notes, suited_visitors, warnings, worth_of_running
from whicharm.plain.labels import Caption
from whicharm.plain.tables import Group, Table, Tables
from whicharm.reports.reader import ExperimentDetail

_COLOURS = 7
_SEGMENTS = 6
_BREAKDOWNS = 4
_PRINTED_ROWS = 10


class Scale(NamedTuple):
    """The axis on which a table's changes are drawn. Zero is in its middle."""

    reach: float

    @classmethod
    def of(cls, table: Table) -> Self:
        """Returns a scale that covers the estimates and their intervals, but for unusually wide ones."""
        changes = [row.change for group in table.groups for row in group.rows if row.change]
        intervals = [change.interval for change in changes if change.interval] or [(0.0, 0.0)]
        farthest = max((abs(change.estimate) for change in changes), default=0)
        usual_width = median(high - low for low, high in intervals)
        widest = max(abs(end) for interval in intervals for end in interval)
        # A lift has no upper bound, so vast ranges would push every estimate onto zero.
        room = min(usual_width, max(farthest, 1)) if all(each.is_lift for each in changes) else usual_width
        return cls(1.05 * max(farthest, min(widest, farthest + room)) or 1)

    def at(self, value: float) -> str:
        return f"{min(max(0.5 + value / self.reach / 2, 0), 1):.1%}"


class Shown:
    """Its top variants, segments, breakdowns and pairs, or all of them with `everything`."""

    def __init__(self, detail: ExperimentDetail, everything: bool) -> None:
        report, roster = detail.report, detail.experiment.roster
        by_name, ranked = {variant.name: variant for variant in report.variants}, listing.ranked(detail)
        names = listing.listed(detail, None if everything else listing.MOST_ROWS)
        self.title = roster.title_of
        self.variants = [by_name[name] for name in names]
        # The list with buttons is never sorted by results.
        self.managed = [variant for variant in report.variants if variant.name in names]
        coloured = {variant.name for variant in ranked[:_COLOURS]}
        self.charted = [variant for variant in report.variants if variant.name in coloured]
        self._tones = {variant.name: str(tone) for tone, variant in enumerate(self.charted)}

        tables = Tables(detail, names)
        self.units, self.main, self.further = tables.units, tables.main(), tables.further()
        self.against_the_leader = tables.against_the_leader()
        self.warnings, self.earnings = warnings(detail), earnings(detail)
        self.worth_of_running = worth_of_running(detail)
        self.suited, self.feature_notes = suited_visitors(detail), feature_notes(detail)

        in_groups = tables if everything else Tables(detail, [name for name in names if name in coloured])
        largest = sorted(report.segments, key=lambda each: -each.trials)[: None if everything else _SEGMENTS]
        differing_first = listing.breakdowns(detail)
        breakdowns = differing_first[: None if everything else _BREAKDOWNS]
        self.groups = (
            [in_groups.segments([each for each in report.segments if each in largest])] if largest else []
        )
        self.groups += map(in_groups.breakdown, breakdowns)
        self.has_more_groups = (
            bool(self.groups)
            and not everything
            and (
                len(largest) < len(report.segments)
                or len(breakdowns) < len(differing_first)
                or len(roster) > _COLOURS
            )
        )

        pairs = listing.other_pairs(detail)
        self.pairs = pairs[: None if everything else listing.MOST_ROWS]
        self.has_more_pairs = len(self.pairs) < len(pairs)
        self.payloads = {
            variant.name: _payload_text(variant.payload)
            for variant in roster.variants
            if variant.payload != payloads.NULL and variant.name in names
        }
        self.printed = {variant.name for variant in ranked[:_PRINTED_ROWS]}
        self.further_in_brief = self._in_brief(ranked[1].name) if self.further else None

    def tone(self, name: str) -> str:
        return self._tones.get(name, "other")

    def _in_brief(self, name: str) -> Table:
        """Returns one variant's row of each further metric, which is all that fits on a printed page."""
        rows = []
        for table in self.further:
            control, *others = table.groups[0].rows
            own = next(row for row in others if row.name == name)
            title = table.title.partition(": ")[2] + " (lower is better)" * bool(table.is_lower_better)
            rows.append(own._replace(name=title, title=title, figures=[control.figures[-1], own.figures[-1]]))
        *columns, change = map(Caption, ("Control", "This variant", "Against control"))
        return Table(f"Other metrics of “{self.title(name)}”", [], columns, change, None, [Group("", rows)])


def _payload_text(payload: msgspec.Raw) -> str:
    text = bytes(payload).decode()
    return msgspec.json.decode(text, type=str) if text.startswith('"') else text
