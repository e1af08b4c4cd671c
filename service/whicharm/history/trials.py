"""Stores trials and their allocations, and reads them back a page at a time."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial

from sqlalchemy import func, select, tuple_

from whicharm.history import bulk, dead_letters, rewards
from whicharm.history.database import Connection
from whicharm.history.tables import allocations, trials
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Cell, Position, Trial

PAGE_TRIALS = 2000
START: Position = (-1, 0)  # before every trial

_LAST = 2**63 - 1


def add_trials(connection: Connection, rows: Sequence[Trial]) -> Sequence[Trial]:
    """Inserts trials and returns those that were new. A trial that SQL refuses becomes a dead letter."""
    return bulk.insert_new(connection, trials, rows, partial(dead_letters.add_row, connection))


def stored_allocations(
    connection: Connection, experiment: Experiment, allocation_ids: Iterable[int]
) -> dict[int, bytes]:
    """Returns these allocations as they are encoded, by allocation id."""
    query, ids = select(allocations).filter_by(experiment_id=experiment.id), sorted(set(allocation_ids))
    return {
        row.id: row.probabilities
        for start in range(0, len(ids), PAGE_TRIALS)
        for row in connection.execute(query.where(allocations.c.id.in_(ids[start : start + PAGE_TRIALS])))
    }


def add_allocations(connection: Connection, rows: Sequence[tuple[int, int, bytes]]) -> None:
    """Stores allocations, each given as (experiment id, allocation id, encoded probabilities)."""
    bulk.insert_or_skip(connection, allocations, rows)


def end_of(time_ms: int) -> Position:
    """Returns the position after every trial decided at that time."""
    return time_ms, _LAST


def read_trials(
    connection: Connection, experiment: Experiment, after: Position, through_ms: int = _LAST, limit: int = 0
) -> list[Trial]:
    """Returns, in order, up to `limit` of the trials that follow `after`. The default is one page."""
    order = trials.c.decided_at_ms, trials.c.nonce
    query = select(trials).filter_by(experiment_id=experiment.id).order_by(*order).limit(limit or PAGE_TRIALS)
    rows = connection.execute(query.where(tuple_(*order) > after, trials.c.decided_at_ms <= through_ms))
    return list(map(Trial._make, rows.all()))


def trials_at(connection: Connection, experiment: Experiment, positions: Collection[Position]) -> list[Trial]:
    query = select(trials).filter_by(experiment_id=experiment.id)
    pages = (connection.execute(query.where(wanted)) for wanted in rewards.at_positions(trials, positions))
    return [Trial._make(row) for page in pages for row in page]


def first_time(
    connection: Connection, experiment: Experiment, after_ms: int = -1, skip: int = 0
) -> int | None:
    """Returns when the first trial after `after_ms` was decided, or with `skip` that many trials later."""
    decided_at = trials.c.decided_at_ms
    times = select(decided_at).filter_by(experiment_id=experiment.id).where(decided_at > after_ms)
    first: int | None = connection.scalar(times.order_by(decided_at).offset(skip).limit(1))
    return first


def count_between(
    connection: Connection, experiment: Experiment, first_ms: int, last_ms: int
) -> dict[Cell, int]:
    """Returns how many trials were decided in that period, by stratum and variant id."""
    cell = trials.c.segment, trials.c.variant
    query = select(*cell, func.count()).filter_by(experiment_id=experiment.id).group_by(*cell)
    rows = connection.execute(query.where(trials.c.decided_at_ms.between(first_ms, last_ms)))
    return {(stratum, variant): count for stratum, variant, count in rows}


def last_time(connection: Connection, experiment: Experiment, through_ms: int = _LAST) -> int:
    """Returns when the last trial up to that time was decided, or 0 if there is none."""
    query = select(func.max(trials.c.decided_at_ms)).where(trials.c.experiment_id == experiment.id)
    return connection.scalar(query.where(trials.c.decided_at_ms <= through_ms)) or 0


def count_trials(connection: Connection, experiment: Experiment) -> int:
    query = select(func.count()).where(trials.c.experiment_id == experiment.id)
    return connection.execute(query).scalar_one()
