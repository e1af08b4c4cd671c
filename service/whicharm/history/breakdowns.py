"""Stores an experiment's breakdowns: their groups, their sums, and the stragglers yet to be added."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import numpy as np
from msgspec import Struct, msgpack
from sqlalchemy import delete, false, insert, select, tuple_, update

from whicharm.history import bulk, jobs, recaps
from whicharm.history.database import Condition, Connection
from whicharm.history.tables import breakdown_stragglers as stragglers
from whicharm.history.tables import breakdowns, rewards
from whicharm.history.trials import end_of, in_order, same_decision
from whicharm.inference.ages import ages_ms
from whicharm.inference.group_sums import GroupSums
from whicharm.learners.context.grouping import Grouping
from whicharm.learners.context.observations import Contexts
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Position, Reward, Trial
from whicharm.stats.sums import Ints, Packed

IS_NO_STRAGGLER: Condition = ~(
    select(stragglers.c.nonce)
    .where(same_decision(stragglers, rewards), stragglers.c.is_trial == false())
    .where(stragglers.c.event_id == rewards.c.event_id)
    .exists()
)


class Layout(Struct):
    """What the axes of the sums stand for, and which trials they cover."""

    groupings: list[Grouping]  # one for each attribute. Their levels are numbered on from one to the next
    variants: list[int]  # ids, the control's first
    since_ms: int  # earlier trials are left out

    @property
    def starts(self) -> list[int]:
        """The number of each attribute's first level, and then that of all the levels."""
        return list(accumulate(map(len, self.groupings), initial=0))

    def levels(self, contexts: Contexts) -> Ints:
        """Returns each context's level under each attribute, as (attributes, rows)."""
        own = [grouping.levels(contexts, at) for at, grouping in enumerate(self.groupings)]
        return np.array([levels + start for levels, start in zip(own, self.starts, strict=False)])


class Cursors(Struct):
    """How far the job `break_down` has come."""

    at_ms: int  # the time up to which the trials have grown older
    trials: Position  # the last trial that is counted
    rewards: list[Position]  # for each place along the sums' ages: the last trial whose rewards are there
    known_variants: int  # a variant with this id or a higher one is in no counted trial's offer
    reviewed: list[float]  # each level's trials when the layout was last reviewed; 0 if too few to show


class _Figures(Struct):
    """What a report reads."""

    layout: Layout
    through_ms: list[int]
    trials: Packed
    sums: Packed


class _Work(Struct):
    """What only the job reads."""

    cursors: Cursors
    waiting: list[tuple[int, int, Packed]]


@dataclass
class Breakdowns:
    layout: Layout
    sums: GroupSums
    cursors: Cursors

    @classmethod
    def empty(cls, experiment: Experiment, layout: Layout) -> Self:
        levels, aggregate = layout.starts[-1], "mean" if experiment.is_duel else experiment.metric.aggregate
        sums = GroupSums.empty(_ages_of(experiment), aggregate, levels, len(layout.variants))
        places, start = sums.sums.shape[2], end_of(layout.since_ms - 1)
        return cls(layout, sums, Cursors(0, start, [start] * places, experiment.id_count, [0] * levels))


def read_figures(connection: Connection, experiment: Experiment) -> tuple[Layout, GroupSums] | None:
    """Returns the sums, without the trials' weights that wait for an age."""
    if (
        stored := connection.scalar(select(breakdowns.c.figures).filter_by(experiment_id=experiment.id))
    ) is None:
        return None
    figures = msgpack.decode(stored, type=_Figures)
    arrays = figures.trials.unpack(), figures.sums.unpack()
    return figures.layout, GroupSums(_ages_of(experiment), figures.through_ms, *arrays)


def read(connection: Connection, experiment: Experiment) -> Breakdowns | None:
    if (figures := read_figures(connection, experiment)) is None:
        return None
    stored = connection.execute(select(breakdowns.c.work).filter_by(experiment_id=experiment.id)).scalar_one()
    work, (layout, sums) = msgpack.decode(stored, type=_Work), figures
    sums.waiting = {(age, end_ms): weights.unpack() for age, end_ms, weights in work.waiting}
    return Breakdowns(layout, sums, work.cursors)


def write(connection: Connection, experiment: Experiment, state: Breakdowns, most_erasures: int) -> None:
    """Stores the breakdowns, which last until more than `most_erasures` contexts have been erased."""
    sums, own = state.sums, breakdowns.c.experiment_id == experiment.id
    figures = _Figures(state.layout, sums.through_ms, Packed.of(sums.trials), Packed.of(sums.sums))
    work = _Work(state.cursors, [(*key, Packed.of(weights)) for key, weights in sums.waiting.items()])
    row = {"figures": msgpack.encode(figures), "work": msgpack.encode(work), "most_erasures": most_erasures}
    if not connection.execute(update(breakdowns).where(own), row).rowcount:
        connection.execute(insert(breakdowns), row | {"experiment_id": experiment.id, "erasures": 0})


def clear(connection: Connection, experiment: Experiment) -> None:
    for table in (breakdowns, stragglers):
        connection.execute(delete(table).filter_by(experiment_id=experiment.id))


def clear_if_changed(connection: Connection, old: Experiment, new: Experiment, has_pruned: bool) -> None:
    """Clears the breakdowns if their sums would mean something else under the new definition.

    Once trials are pruned, the metric can change only in ways that leave every outcome as it was.
    """
    before, after = ((each.attributes, each.definition.learner, each.control) for each in (old, new))
    if old.attributes and (before != after or (old.metric != new.metric and not has_pruned)):
        clear(connection, new)


def note_erased(connection: Connection, experiment_ids: Iterable[int]) -> None:
    """Counts erased contexts, given each one's experiment, and starts over where they are too many."""
    for experiment_id, count in Counter(experiment_ids).items():
        own = breakdowns.c.experiment_id == experiment_id
        connection.execute(update(breakdowns).where(own).values(erasures=breakdowns.c.erasures + count))
        outdated = delete(breakdowns).where(own, breakdowns.c.erasures > breakdowns.c.most_erasures)
        if connection.execute(outdated).rowcount:
            jobs.request_by_id(connection, experiment_id, "break_down")
            recaps.discard(connection, experiment_id)  # its message may quote an erased value


def note_trials(connection: Connection, experiment: Experiment, new: Iterable[Trial], at_ms: int) -> None:
    """Lists as stragglers those new trials that breakdowns, brought up to that time, may have passed."""
    if experiment.attributes:
        through_ms = at_ms - _ages_of(experiment)[0]
        rows = [(experiment.id, True, *each.position, "") for each in new if each.decided_at_ms <= through_ms]
        bulk.insert_or_skip(connection, stragglers, rows)


def note_rewards(connection: Connection, experiment: Experiment, new: Iterable[Reward], at_ms: int) -> None:
    """Lists as stragglers the main metric's new rewards that arrived by that time."""
    if experiment.attributes:
        passed = (each for each in new if each.rewarded_at_ms <= at_ms)
        rows = [(experiment.id, False, *each.position, each.event_id) for each in passed]
        bulk.insert_or_skip(connection, stragglers, rows)


def first_stragglers(
    connection: Connection, experiment: Experiment, is_trial: bool, limit: int
) -> list[Position]:
    """Returns the first few trials that straggle or, without `is_trial`, that have a reward which does."""
    order = in_order(stragglers)
    query = select(*order).filter_by(experiment_id=experiment.id, is_trial=is_trial).distinct()
    return [(time_ms, nonce) for time_ms, nonce in connection.execute(query.order_by(*order).limit(limit))]


def clear_stragglers(connection: Connection, experiment: Experiment, is_trial: bool, last: Position) -> None:
    own = delete(stragglers).filter_by(experiment_id=experiment.id, is_trial=is_trial)
    connection.execute(own.where(tuple_(*in_order(stragglers)) <= last))


def _ages_of(experiment: Experiment) -> list[int]:
    return [int(age) for age in ages_ms(experiment.metric.final_age_ms)]
