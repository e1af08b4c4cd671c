"""Stores trials and their allocations, and finds the rows of any table by their decision's position."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Column, ColumnElement, FromClause, Select, Table, and_, bindparam, func, select, tuple_

from whicharm.history import bulk, dead_letters
from whicharm.history.database import Condition, Connection
from whicharm.history.tables import allocations, progress, sticky_users, trials
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Cell, Position, Trial, TrialColumns

PAGE_TRIALS = 2000
START: Position = (-1, 0)  # before every trial

_LAST = 2**63 - 1
_TRIALS_A_QUERY = 5000

# Every recommendation needs these, and building a query takes longer than running it.
_TIME, _IS_OWN = trials.c.decided_at_ms, trials.c.experiment_id == bindparam("id")
_FIRST_TIME = select(_TIME).where(_IS_OWN, bindparam("ms", type_=_TIME.type) < _TIME).order_by(_TIME)
_FIRST_TIME = _FIRST_TIME.offset(bindparam("skip")).limit(1)


def _last_up_to(time_ms: Column[Any]) -> ColumnElement[Any]:
    is_wanted = time_ms.table.c.experiment_id == bindparam("id"), bindparam("ms", type_=_TIME.type) >= time_ms
    return select(func.max(time_ms)).where(*is_wanted).scalar_subquery()


_LAST_TIME = select(func.coalesce(_last_up_to(_TIME), _last_up_to(progress.c.pruned_through_ms)))
_START_TIME = select(
    func.coalesce(progress.c.first_pruned_ms, select(func.min(_TIME)).where(_IS_OWN).scalar_subquery())
).where(progress.c.experiment_id == bindparam("id"))


def in_order(table: Table) -> tuple[ColumnElement[int], ColumnElement[int]]:
    """Returns the columns that hold a row's position."""
    return table.c.decided_at_ms, table.c.nonce


def same_decision(one: FromClause, other: FromClause) -> Condition:
    return and_(*(one.c[name] == other.c[name] for name in ("experiment_id", "decided_at_ms", "nonce")))


def at_positions(table: Table, positions: Collection[Position]) -> Iterator[Condition]:
    """Yields conditions that together select these trials' rows, each short enough for one query."""
    ordered = sorted(positions)
    for start in range(0, len(ordered), _TRIALS_A_QUERY):
        times_ms, nonces = zip(*ordered[start : start + _TRIALS_A_QUERY], strict=True)
        # Adding 0 stops SQLite from trying every pair of a time and a nonce in the index.
        yield table.c.decided_at_ms.in_(set(times_ms)) & (table.c.nonce + 0).in_(nonces)


def page_after(
    connection: Connection, table: Table, wanted: Condition, after: Position, size: int
) -> tuple[Condition, Position | None]:
    """Returns the condition for the next page of about `size` wanted rows, and where that page ends.

    No decision's rows are split between pages. The last page's end is None.
    """
    order = in_order(table)
    later = wanted & (tuple_(*order) > after)
    end = connection.execute(select(*order).where(later).order_by(*order).offset(size).limit(1)).first()
    if end is None:
        return later, None
    return later & (tuple_(*order) <= tuple(end)), (end.decided_at_ms, end.nonce)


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


def add_allocations(connection: Connection, rows: Sequence[tuple[int, int, bytes, int]]) -> None:
    """Stores allocations, each as (experiment id, allocation id, encoded probabilities, time of last use)."""
    bulk.insert_or_raise(connection, allocations, rows, "used_at_ms")


def end_of(time_ms: int) -> Position:
    """Returns the position after every trial decided at that time."""
    return time_ms, _LAST


def read_trials(
    connection: Connection, experiment: Experiment, after: Position, through_ms: int = _LAST, limit: int = 0
) -> list[Trial]:
    """Returns, in order, up to `limit` (if 0, `PAGE_TRIALS`) trials past `after`, up to `through_ms`."""
    rows = connection.execute(_page(experiment, after, through_ms, limit or PAGE_TRIALS))
    return list(map(Trial._make, rows.all()))


def read_sticky_users(connection: Connection, experiment: Experiment, after: Position) -> list[Trial]:
    """Returns a page of the pruned trials past `after` that are kept for their users."""
    own = sticky_users.c.experiment_id == experiment.id
    in_page, _ = page_after(connection, sticky_users, own, after, PAGE_TRIALS)
    return list(map(Trial._make, connection.execute(select(sticky_users).where(in_page))))


def read_columns(
    connection: Connection, experiment: Experiment, after: Position, through_ms: int, limit: int
) -> TrialColumns | None:
    """Returns the trials of `read_trials` by column, or None if there are none."""
    names = ("segment" if name == "stratum" else name for name in TrialColumns._fields)
    query = _page(experiment, after, through_ms, limit).with_only_columns(*(trials.c[name] for name in names))
    rows = connection.execute(query).all()
    return TrialColumns(*zip(*rows, strict=True)) if rows else None


def _page(experiment: Experiment, after: Position, through_ms: int, limit: int) -> Select[*bulk.Values]:
    order = in_order(trials)
    query = select(trials).filter_by(experiment_id=experiment.id).order_by(*order).limit(limit)
    return query.where(tuple_(*order) > after, trials.c.decided_at_ms <= through_ms)


def trials_at(connection: Connection, experiment: Experiment, positions: Collection[Position]) -> list[Trial]:
    query = select(trials).filter_by(experiment_id=experiment.id)
    pages = (connection.execute(query.where(wanted)) for wanted in at_positions(trials, positions))
    return [Trial._make(row) for page in pages for row in page]


def first_time(
    connection: Connection, experiment: Experiment, after_ms: int = -1, skip: int = 0
) -> int | None:
    """Returns the time of the first stored trial after `after_ms`, once `skip` are skipped, or None."""
    first: int | None = connection.scalar(_FIRST_TIME, {"id": experiment.id, "ms": after_ms, "skip": skip})
    return first


def start_time(connection: Connection, experiment: Experiment) -> int:
    """Returns when the first trial was decided, even if it is pruned, or 0 if there is none."""
    return connection.scalar(_START_TIME, {"id": experiment.id}) or 0


def nth_position(
    connection: Connection, experiment: Experiment, after: Position, through_ms: int, count: int
) -> Position | None:
    """Returns the position of the `count`-th trial past `after`, or None if fewer came up to `through_ms`."""
    order = in_order(trials)
    later = trials.c.experiment_id == experiment.id, tuple_(*order) > after, order[0] <= through_ms
    row = connection.execute(select(*order).where(*later).order_by(*order).offset(count - 1).limit(1)).first()
    return row and (row.decided_at_ms, row.nonce)


def count_between(
    connection: Connection, experiment: Experiment, first_ms: int, last_ms: int
) -> dict[Cell, int]:
    """Returns how many trials were decided in that period, by stratum and variant id."""
    cell = trials.c.segment, trials.c.variant
    query = select(*cell, func.count()).filter_by(experiment_id=experiment.id).group_by(*cell)
    rows = connection.execute(query.where(trials.c.decided_at_ms.between(first_ms, last_ms)))
    return {(stratum, variant): count for stratum, variant, count in rows}


def last_time(connection: Connection, experiment: Experiment, through_ms: int = _LAST) -> int:
    """Returns when the last trial up to that time was decided, or 0. Of pruned ones it knows the last."""
    return connection.scalar(_LAST_TIME, {"id": experiment.id, "ms": through_ms}) or 0


def count_rows(connection: Connection, experiment: Experiment, table: Table, *only: Condition) -> int:
    query = select(func.count()).where(table.c.experiment_id == experiment.id, *only)
    return connection.execute(query).scalar_one()
