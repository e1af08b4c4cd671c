"""What a report says of each attribute's groups of visitors."""

from datetime import datetime
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Struct

from whicharm.history import breakdowns
from whicharm.inference.breakdown import MIN_RATE_TRIALS, GroupResults, compare_groups, differ, log_evidence
from whicharm.inference.lift import Bounded
from whicharm.model.clock import to_datetime
from whicharm.model.metric import TIE
from whicharm.model.validation import means
from whicharm.policies import Bools
from whicharm.reports.comparisons import Lift, LiftInterval, figures
from whicharm.reports.findings import quoted
from whicharm.reports.metric_results import MetricResults
from whicharm.stats.sums import Ints


class GroupVariant(Struct):
    name: str
    rate: Annotated[float | None, means("The mean reward had the whole group been given it, in your units.")]
    lift: Lift
    lift_interval: LiftInterval


class BreakdownGroup(Struct):
    name: Annotated[
        str, means("A value, a range of numbers, `missing`, or `other` for all the rarer values.")
    ]
    trials: int
    variants: Annotated[list[GroupVariant], means("Of very many, the control and the most tried.")]


class Breakdown(Struct):
    name: Annotated[str, means("The attribute's.")]
    differs: Annotated[
        bool, means("Whether a lift really varies among the groups, allowing for how many were looked at.")
    ]
    groups: list[BreakdownGroup]
    since: Annotated[datetime | None, means("Earlier trials are left out; null if none are.")] = None


class _Table(NamedTuple):
    """The results of all the attributes' groups, a row for each."""

    attributes: Ints
    names: list[str]
    trials: list[int]
    slots: list[int]  # of the columns, the control's first
    results: GroupResults
    differs: Bools  # by attribute
    since: datetime | None


class BreakdownResults:
    """An experiment's breakdowns of the main metric. They are read when first needed."""

    def __init__(self, main: MetricResults) -> None:
        self._main, self._experiment = main, main.experiment

    def describe(self) -> list[Breakdown]:
        table, described = self._table, [Breakdown(name, False, []) for name in self._experiment.attributes]
        if table is None:
            return described
        names, order = self._main.roster.names, np.argsort(table.slots).tolist()
        for row, at in enumerate(table.attributes.tolist()):
            rates = [None if np.isnan(rate) else rate for rate in (table.results.rates[row] + 0.0).tolist()]
            lifts = figures(Bounded._make(each[row] for each in table.results.lift))
            variants = [GroupVariant(names[table.slots[each]], rates[each], *lifts[each]) for each in order]
            described[at].differs, described[at].since = bool(table.differs[at]), table.since
            described[at].groups.append(BreakdownGroup(table.names[row], table.trials[row], variants))
        return described

    def loss_by(self, slot: int) -> str:
        """Returns a sentence on the largest group that would clearly lose by the variant. It may be empty.

        A lift's interval shows that, under an attribute whose lifts differ.
        """
        table, roster = self._table, self._main.roster
        if table is None or slot not in table.slots:
            return ""
        ends = self._main.metric.sign * np.array(table.results.lift[1:])
        if slot == roster.control:
            is_loss = (ends > 0).all(0) & roster.enabled[table.slots]
        else:
            is_loss = (ends < 0).all(0) & np.equal(table.slots, slot)
        losses = np.argwhere(is_loss & table.differs[table.attributes, None]).tolist()
        if not losses:
            return ""
        row, column = max(losses, key=lambda loss: table.trials[loss[0]])
        better = quoted(roster, table.slots[column] if slot == roster.control else roster.control)
        attribute = self._experiment.attributes[table.attributes[row]]
        return f" But {better} does better where “{attribute}” is “{table.names[row]}”."

    @cached_property
    def _table(self) -> _Table | None:
        main, experiment = self._main, self._experiment
        if not experiment.attributes or not (stored := breakdowns.read_figures(main.connection, experiment)):
            return None
        layout, sums = stored
        groups = [
            (at, group.name, np.add(group.levels, start))
            for at, (grouping, start) in enumerate(zip(layout.groupings, layout.starts, strict=False))
            for group in grouping.groups(sums.trials[start : start + len(grouping)])
        ]
        if not groups:
            return None
        columns = [column for column, variant in enumerate(layout.variants) if variant in main.roster.slot_of]
        slots = [main.roster.slot_of[layout.variants[column]] for column in columns]
        ats, names, levels = zip(*groups, strict=True)
        merged = np.stack([sums.sums[:, :, :, each].sum(3) for each in levels], 3)[..., columns, :]
        # Each variant is in a test of two, which takes the share of the error rate that it has overall.
        rivals = main.test.rivals
        terms = main.test.terms._replace(metrics=rivals, retired=0)
        results = compare_groups(merged, main.metric, main.totals.extremes, terms)
        attributes = np.array(ats)
        differs = differ(
            log_evidence(results.contrast, main.metric, attributes, len(layout.groupings), rivals)
        )
        trials = [round(sums.trials[each].sum()) for each in levels]
        return _Table(
            attributes,
            list(names),
            trials,
            slots,
            _of_duel(results) if experiment.is_duel else results,
            differs,
            to_datetime(layout.since_ms) if layout.since_ms else None,
        )


def _of_duel(results: GroupResults) -> GroupResults:
    """Gives each variant's share of the wins against the control, in either position. A duel has no lift."""
    pair = results.contrast
    rates = np.where(
        pair.own_trials + pair.other_trials >= MIN_RATE_TRIALS, TIE - pair.difference / 2, np.nan
    )
    return results._replace(rates=rates, lift=Bounded(*np.full((3, *rates.shape), np.nan)))
