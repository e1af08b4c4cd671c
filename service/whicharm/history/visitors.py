"""Stores who has which trial or deferred decision: users, and their linked devices."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import (
    ColumnElement,
    FromClause,
    Table,
    and_,
    bindparam,
    delete,
    exists,
    func,
    select,
    tuple_,
    update,
)

from whicharm.history import bulk
from whicharm.history.database import Connection
from whicharm.history.rewards import at_positions
from whicharm.history.tables import draws, links, trials
from whicharm.history.trials import PAGE_TRIALS
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Position, Trial, VisitorCounts


class Link(NamedTuple):
    """A device that shares an account's trial: a row of the table `links`."""

    experiment_id: int
    decided_at_ms: int
    nonce: int
    anonymous_id: str

    @property
    def position(self) -> Position:
        return self.decided_at_ms, self.nonce


class Holder(NamedTuple):
    """A user or device that holds a deferred decision: a row of the table `draws`."""

    experiment_id: int
    decided_at_ms: int
    nonce: int
    user_id: str
    is_device: bool
    draw: bytes


def same_decision(one: FromClause, other: FromClause) -> ColumnElement[bool]:
    return and_(*(one.c[name] == other.c[name] for name in ("experiment_id", "decided_at_ms", "nonce")))


def add_links(connection: Connection, rows: Sequence[Link]) -> None:
    """Stores links. A device that already has a link keeps it, even if Redis has forgotten that link."""
    bulk.insert_new(connection, links, rows, lambda row, reason: None)


def add_holders(connection: Connection, rows: Sequence[Holder]) -> None:
    bulk.insert_new(connection, draws, rows, lambda row, reason: None)


def take_holders(
    connection: Connection, experiment: Experiment, positions: Collection[Position]
) -> list[Holder]:
    """Deletes and returns the holders of these deferred decisions."""
    own = delete(draws).filter_by(experiment_id=experiment.id).returning(draws)
    return [
        Holder._make(row)
        for wanted in at_positions(draws, positions)
        for row in connection.execute(own.where(wanted))
    ]


def give_trials(connection: Connection, experiment: Experiment, owners: list[tuple[Position, str]]) -> None:
    """Makes each user the owner of a trial, unless they have one already."""
    other = trials.alias()
    is_free = ~exists().where(other.c.experiment_id == experiment.id, other.c.user_id == bindparam("owner"))
    statement = update(trials).filter_by(
        experiment_id=experiment.id, decided_at_ms=bindparam("at_ms"), nonce=bindparam("of_nonce")
    )
    if rows := [{"at_ms": at_ms, "of_nonce": nonce, "owner": owner} for (at_ms, nonce), owner in owners]:
        connection.execute(statement.where(is_free).values(user_id=bindparam("owner")), rows)


def read_links(connection: Connection, experiment: Experiment, after: Position) -> list[tuple[str, Trial]]:
    """Returns a page of devices, each with the trial that it is linked to. The trials follow `after`."""
    query = select(links.c.anonymous_id, trials).join_from(links, trials, same_decision(links, trials))
    rows = connection.execute(query.where(*_page(connection, links, experiment, after)))
    return [(device_id, Trial._make(trial)) for device_id, *trial in rows]


def read_holders(connection: Connection, experiment: Experiment, after: Position) -> list[Holder]:
    query = select(draws).where(*_page(connection, draws, experiment, after))
    return list(map(Holder._make, connection.execute(query)))


def oldest_draws(connection: Connection, experiment: Experiment, through_ms: int, limit: int) -> list[bytes]:
    """Returns the oldest unexposed deferred decisions made by that time, once for each of their holders."""
    query = select(draws.c.draw).filter_by(experiment_id=experiment.id).order_by(draws.c.decided_at_ms)
    return list(connection.scalars(query.where(draws.c.decided_at_ms <= through_ms).limit(limit)))


def first_draw_time(connection: Connection, experiment: Experiment) -> int | None:
    query = select(func.min(draws.c.decided_at_ms)).where(draws.c.experiment_id == experiment.id)
    first_ms: int | None = connection.scalar(query)
    return first_ms


def _page(
    connection: Connection, table: Table, experiment: Experiment, after: Position
) -> list[ColumnElement[bool]]:
    """Returns the conditions that select a page of rows after a position, with no decision's rows split."""
    order = table.c.decided_at_ms, table.c.nonce
    later = [table.c.experiment_id == experiment.id, tuple_(*order) > after]
    last = select(*order).where(*later).order_by(*order).offset(PAGE_TRIALS).limit(1)
    return later + [tuple_(*order) <= tuple(position) for position in connection.execute(last)]


def count(connection: Connection, experiment: Experiment) -> VisitorCounts:
    def rows(table: Table, *conditions: ColumnElement[bool]) -> int:
        query = select(func.count()).where(table.c.experiment_id == experiment.id, *conditions)
        return connection.execute(query).scalar_one()

    has_own = exists().where(
        trials.c.experiment_id == experiment.id, trials.c.user_id == links.c.anonymous_id
    )
    users = rows(trials, trials.c.user_id.is_not(None)) + rows(links, ~has_own)
    return VisitorCounts(users, rows(links), rows(trials, trials.c.deferred.is_not(None)), rows(draws))


def trial_of_user(connection: Connection, experiment: Experiment, user_id: str) -> Trial | None:
    """Returns the id's own trial, or else the one that it is linked to."""
    own = select(trials).filter_by(experiment_id=experiment.id, user_id=user_id)
    linked = select(trials).join(links, same_decision(links, trials))
    linked = linked.where(links.c.experiment_id == experiment.id, links.c.anonymous_id == user_id)
    row = connection.execute(own).first() or connection.execute(linked).first()
    return None if row is None else Trial._make(row)
