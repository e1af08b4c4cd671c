"""Stores who has which trial or deferred decision: users, their linked devices, and their erasure."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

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
    union,
    update,
)

from whicharm.history import bulk, shards
from whicharm.history.contexts import erase as erase_context
from whicharm.history.database import Connection
from whicharm.history.rewards import at_positions
from whicharm.history.tables import (
    contexts,
    deletions,
    draws,
    erasures,
    experiments,
    links,
    set_aside,
    trials,
)
from whicharm.history.trials import PAGE_TRIALS
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Position, Trial, VisitorCounts


class Link(NamedTuple):
    """A row of the table `links`."""

    experiment_id: int
    decided_at_ms: int
    nonce: int
    anonymous_id: str


class Holder(NamedTuple):
    """A row of the table `draws`."""

    experiment_id: int
    decided_at_ms: int
    nonce: int
    user_id: str
    is_device: bool
    draw: bytes


def _same_decision(one: FromClause, other: FromClause) -> ColumnElement[bool]:
    return and_(*(one.c[name] == other.c[name] for name in ("experiment_id", "decided_at_ms", "nonce")))


def add_links(connection: Connection, rows: Sequence[Link]) -> None:
    """A device keeps its first link, should Redis have forgotten that one."""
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
    """Returns the next devices, each with the trial that it is linked to."""
    query = select(links.c.anonymous_id, trials).join_from(links, trials, _same_decision(links, trials))
    rows = connection.execute(query.where(*_page(connection, links, experiment, after)))
    return [(device_id, Trial._make(trial)) for device_id, *trial in rows]


def read_holders(connection: Connection, experiment: Experiment, after: Position) -> list[Holder]:
    return list(
        map(
            Holder._make,
            connection.execute(select(draws).where(*_page(connection, draws, experiment, after))),
        )
    )


def _page(
    connection: Connection, table: Table, experiment: Experiment, after: Position
) -> list[ColumnElement[bool]]:
    """Returns the conditions for the next rows, ending with the last of a decision's."""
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
    linked = select(trials).join(links, _same_decision(links, trials))
    linked = linked.where(links.c.experiment_id == experiment.id, links.c.anonymous_id == user_id)
    row = connection.execute(own).first() or connection.execute(linked).first()
    return None if row is None else Trial._make(row)


def knows_user(connection: Connection, user_id: str, before_ms: int) -> bool:
    """Returns whether the id owns a trial or holds a deferred decision from before that time."""
    earlier = (
        select(table.c.nonce).where(table.c.user_id == user_id, table.c.decided_at_ms < before_ms)
        for table in (trials, draws)
    )
    return any(connection.execute(query.limit(1)).first() for query in earlier)


def start_erasure(connection: Connection, user_id: str) -> set[str]:
    """Returns all of a person's ids: this one, the accounts that it is a device of, and their devices."""
    device, account = draws.alias(), draws.alias()
    pairs = (
        select(trials.c.user_id, links.c.anonymous_id).where(_same_decision(links, trials)),
        select(account.c.user_id, device.c.user_id).where(
            _same_decision(device, account), device.c.is_device, ~account.c.is_device
        ),
    )

    def partners(of: str, side: int) -> set[str]:
        rows = (
            row
            for query in pairs
            for row in connection.execute(query.where(query.selected_columns[side] == of))
        )
        return {row[1 - side] for row in rows if row[1 - side] is not None}

    accounts = {user_id} | partners(user_id, 1)
    ids = accounts.union(*(partners(each, 0) for each in accounts))
    bulk.insert_or_skip(connection, erasures, [(user_id, each) for each in sorted(ids - {user_id})])
    return {user_id, *connection.scalars(select(erasures.c.user_id).filter_by(requested=user_id))}


def end_erasure(connection: Connection, user_id: str) -> None:
    if connection.execute(delete(erasures).filter_by(requested=user_id)).rowcount:
        shards.note_erasure(connection, 0)


def unlink_user(connection: Connection, shard: int, user_id: str) -> None:
    """Takes the id out of a shard's trials, links and dead letters, and drops its draws and contexts."""
    in_shard = union(
        select(experiments.c.id).where(experiments.c.shard == shard),
        select(deletions.c.experiment_id).where(deletions.c.shard == shard),
    )
    owned = select(trials).where(trials.c.user_id == user_id, trials.c.experiment_id.in_(in_shard))
    for row in connection.execute(owned).all():
        erase_context(connection, row.experiment_id, (row.decided_at_ms, row.nonce))
    for table in (trials, set_aside):
        of_user = (table.c.user_id == user_id, table.c.experiment_id.in_(in_shard))
        connection.execute(update(table).where(*of_user).values(user_id=None))
    connection.execute(
        delete(links).where(links.c.anonymous_id == user_id, links.c.experiment_id.in_(in_shard))
    )
    held = select(draws).where(draws.c.user_id == user_id, draws.c.experiment_id.in_(in_shard))
    for row in connection.execute(held).all():
        for table in (draws, contexts):
            connection.execute(delete(table).filter_by(**_key(row)))
    shards.note_erasure(connection, shard)


def _key(row: Any) -> dict[str, int]:
    return {"experiment_id": row.experiment_id, "decided_at_ms": row.decided_at_ms, "nonce": row.nonce}
