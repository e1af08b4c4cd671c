"""What a report says of each attribute's groups of visitors."""

from functools import cached_property
from itertools import pairwise

import numpy as np

from whicharm.history import breakdowns
from whicharm.inference.breakdown import MIN_RATE_TRIALS, GroupResults
from whicharm.inference.group_table import Breakdown, GroupTable, describe
from whicharm.inference.lift import Bounded
from whicharm.model.clock import to_datetime
from whicharm.model.metric import TIE
from whicharm.reports.findings import quoted
from whicharm.reports.metric_results import MetricResults


class BreakdownResults:
    """An experiment's breakdowns of the main metric. They are read when first needed."""

    def __init__(self, main: MetricResults) -> None:
        self._main, self._experiment = main, main.experiment

    def describe(self) -> list[Breakdown]:
        return describe(self._table, self._experiment.attributes, self._main.roster.names)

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
    def _table(self) -> GroupTable | None:
        main, experiment = self._main, self._experiment
        if not experiment.attributes or not (stored := breakdowns.read_figures(main.connection, experiment)):
            return None
        layout, sums = stored
        groups = [
            [(group.name, np.add(group.levels, start)) for group in each.groups(sums.trials[start:end])]
            for each, (start, end) in zip(layout.groupings, pairwise(layout.starts), strict=True)
        ]
        columns = [column for column, variant in enumerate(layout.variants) if variant in main.roster.slot_of]
        slots = [main.roster.slot_of[layout.variants[column]] for column in columns]
        sums.rearrange(columns)
        terms = main.test.terms._replace(metrics=main.test.rivals, retired=0)
        if not (table := GroupTable.of(sums, groups, slots, main.metric, main.totals.extremes, terms)):
            return None
        return table._replace(
            results=_of_duel(table.results) if experiment.is_duel else table.results,
            since=to_datetime(layout.since_ms) if layout.since_ms else None,
        )


def _of_duel(results: GroupResults) -> GroupResults:
    """Gives each variant's share of the wins against the control, in either position. A duel has no lift."""
    pair = results.contrast
    rates = np.where(
        pair.own_trials + pair.other_trials >= MIN_RATE_TRIALS, TIE - pair.difference / 2, np.nan
    )
    return results._replace(rates=rates, lift=Bounded(*np.full((3, *rates.shape), np.nan)))
