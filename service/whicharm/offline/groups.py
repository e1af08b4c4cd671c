"""`analyze --by`: a finished test's results in each group of a column's values."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from whicharm.inference.group_sums import GroupSums
from whicharm.inference.group_table import Breakdown, GroupTable, describe
from whicharm.inference.sequential_test import Terms
from whicharm.learners.context.grouping import Group, Grouping
from whicharm.model.metric import Metric
from whicharm.offline.files.results.trials import Trials
from whicharm.policies import Floats
from whicharm.stats.frame import Frame, Moments
from whicharm.stats.sums import Extremes, Ints


class Grouped(NamedTuple):
    """The trials, split by one attribute."""

    groups: list[Group]
    cells: Ints  # each trial's level and variant, as a position in `trials`
    trials: Floats  # (levels, variants)

    @classmethod
    def of(cls, trials: Trials, attribute: str) -> Self:
        contexts, variants = trials.values_of([attribute]), int(trials.variants.max()) + 1
        grouping = Grouping().revised(contexts, 0)
        cells = grouping.levels(contexts, 0) * variants + trials.variants
        counts = np.bincount(cells, minlength=len(grouping) * variants).reshape(-1, variants).astype(float)
        return cls(grouping.groups(counts.sum(1)), cells, counts)

    @property
    def by_group(self) -> Floats:
        """The trials, as (groups, variants)."""
        return np.array([self.trials[each.levels].sum(0) for each in self.groups])


def break_down(trials: Trials, attributes: Sequence[str], names: list[str], control: str) -> list[Breakdown]:
    """Compares each of the variants `names` with the control, in each group of each attribute."""
    splits = [Grouped.of(trials, each) for each in attributes]
    starts = np.cumsum([0, *(len(each.trials) for each in splits)])
    slots = sorted(range(len(names)), key=lambda slot: names[slot] != control)
    ends = float(trials.outcomes.min()), float(trials.outcomes.max())
    metric = Metric(min(ends[0], 0), max(ends[1], 0), aggregate="first" if trials.events is None else "mean")
    sums = GroupSums.empty([0], metric.aggregate, starts[-1], len(names))
    sums.trials = np.concatenate([each.trials.sum(1) for each in splits])
    sums.add_rewards(_frame(trials, splits), np.arange(starts[-1]).repeat(len(names))[None], slots)
    groups = [
        [(group.name, np.add(group.levels, start)) for group in each.groups]
        for each, start in zip(splits, starts, strict=False)
    ]
    terms = Terms(metric.ends, metrics=len(names) - 1)
    table = GroupTable.of(sums, groups, slots, metric, Extremes(*metric.extremes(ends)), terms)
    return describe(table, attributes, names)


def _frame(trials: Trials, splits: list[Grouped]) -> Frame:
    """Returns a row for each level and variant, all drawn by the split that the test came out with."""
    nothing, shares = np.zeros(len(trials.totals)), np.bincount(trials.variants) / len(trials.variants)
    outcomes = trials.totals, nothing if trials.events is None else trials.events
    moments = Moments.between((nothing, nothing), outcomes)._replace(trials=nothing + 1)
    by_split = [[np.bincount(each.cells, own, each.trials.size) for own in moments] for each in splits]
    sums = np.hstack(by_split, dtype=float)
    zeros = np.zeros(sums.shape[1], np.intp)
    return Frame(np.arange(len(zeros)) % len(shares), zeros, zeros, sums, zeros, shares[None])
