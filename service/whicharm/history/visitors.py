"""Stores who holds which deferred decision, and counts an experiment's users."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from sqlalchemy import delete, func, select

from whicharm.history import bulk
from whicharm.history.database import Connection
from whicharm.history.tables import draws, sticky_users, trials
from whicharm.history.trials import PAGE_TRIALS, at_positions, count_rows, page_after
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Position, VisitorCounts


class Holder(NamedTuple):
    """The id that holds a deferred decision: a row of the table `draws`."""

    experiment_id: int
    decided_at_ms: int
    nonce: int
    user_id: str
    draw: bytes


def add_holders(connection: Connection, rows: Sequence[Holder]) -> None:
    bulk.insert_new(connection, draws, rows)


def take_holders(
    connection: Connection, experiment: Experiment, positions: Collection[Position]
) -> list[Holder]:
    """Deletes and returns the holders of these deferred decisions."""
    own = delete(draws).filter_by(experiment_id=experiment.id).returning(draws)
    pages = (connection.execute(own.where(wanted)) for wanted in at_positions(draws, positions))
    return [Holder._make(row) for page in pages for row in page]


def read_holders(connection: Connection, experiment: Experiment, after: Position) -> list[Holder]:
    in_page, _ = page_after(connection, draws, draws.c.experiment_id == experiment.id, after, PAGE_TRIALS)
    return list(map(Holder._make, connection.execute(select(draws).where(in_page))))


def oldest_deferred(
    connection: Connection, experiment: Experiment, through_ms: int, limit: int
) -> list[bytes]:
    """Returns the oldest deferred decisions up to `through_ms`, as encoded assignments."""
    query = select(draws.c.draw).filter_by(experiment_id=experiment.id).order_by(draws.c.decided_at_ms)
    return list(connection.scalars(query.where(draws.c.decided_at_ms <= through_ms).limit(limit)))


def first_deferred_time(connection: Connection, experiment: Experiment) -> int | None:
    query = select(func.min(draws.c.decided_at_ms)).where(draws.c.experiment_id == experiment.id)
    first_ms: int | None = connection.scalar(query)
    return first_ms


def count(connection: Connection, experiment: Experiment) -> VisitorCounts:
    rows = partial(count_rows, connection, experiment)
    users, exposures = (
        sum(rows(table, table.c[name].is_not(None)) for table in (trials, sticky_users))
        for name in ("user_id", "deferred")
    )
    return VisitorCounts(users, exposures, rows(draws))
