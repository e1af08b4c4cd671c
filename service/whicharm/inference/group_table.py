"""A breakdown as it is shown, in a report and by `analyze`: each variant's rate and lift in each group."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, NamedTuple, Self

import numpy as np
from msgspec import Struct

from whicharm.inference.breakdown import GroupResults, compare_groups, differ, log_evidence
from whicharm.inference.group_sums import GroupSums
from whicharm.inference.lift import Bounded, Lift, LiftInterval, figures
from whicharm.inference.sequential_test import Terms
from whicharm.model.metric import Metric
from whicharm.model.validation import means
from whicharm.policies import Bools
from whicharm.stats.sums import Extremes, Ints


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


class GroupTable(NamedTuple):
    """The results of all the attributes' groups, a row for each."""

    attributes: Ints
    names: list[str]
    trials: list[int]
    slots: list[int]  # of the columns, the control's first
    results: GroupResults
    differs: Bools  # by attribute
    since: datetime | None = None

    @classmethod
    def of(
        cls,
        sums: GroupSums,
        groups: Sequence[Sequence[tuple[str, Ints]]],
        slots: list[int],
        metric: Metric,
        extremes: Extremes,
        terms: Terms,
    ) -> Self | None:
        """`groups` lists each attribute's, by their names and their levels in `sums`. None if it has none.

        Each variant is in a test of two, so `terms.metrics` must be the number of the control's rivals.
        """
        if not any(groups):
            return None
        ats, names, levels = zip(*((at, *each) for at, own in enumerate(groups) for each in own), strict=True)
        merged = np.stack([sums.sums[:, :, :, each].sum(3) for each in levels], 3)
        results, attributes = compare_groups(merged, metric, extremes, terms), np.array(ats)
        differs = differ(log_evidence(results.contrast, metric, attributes, len(groups), terms.metrics))
        trials = [round(sums.trials[each].sum()) for each in levels]
        return cls(attributes, list(names), trials, slots, results, differs)


def describe(table: GroupTable | None, attributes: Sequence[str], names: Sequence[str]) -> list[Breakdown]:
    """Returns each attribute's breakdown. `names` are the variants', by slot."""
    described = [Breakdown(name, False, []) for name in attributes]
    if table is None:
        return described
    order = np.argsort(table.slots).tolist()
    for row, at in enumerate(table.attributes.tolist()):
        rates = [None if np.isnan(rate) else rate for rate in (table.results.rates[row] + 0.0).tolist()]
        lifts = figures(Bounded._make(each[row] for each in table.results.lift))
        variants = [GroupVariant(names[table.slots[each]], rates[each], *lifts[each]) for each in order]
        described[at].differs, described[at].since = bool(table.differs[at]), table.since
        described[at].groups.append(BreakdownGroup(table.names[row], table.trials[row], variants))
    return described
