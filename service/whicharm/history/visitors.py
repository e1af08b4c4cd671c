"""Stores who has which trial or deferred decision: users, and their linked devices."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from sqlalchemy import bindparam, delete, exists, func, select, update

from whicharm.history import bulk
from whicharm.history.database import Connection
from whicharm.history.tables import draws, links, trials
from whicharm.history.trials import PAGE_TRIALS, at_positions, count_rows, page_after, same_decision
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


def add_links(connection: Connection, rows: Sequence[Link]) -> None:
    """Stores links. A device that already has a link keeps it, even if Redis has forgotten that link."""
    bulk.insert_new(connection, links, rows)


def add_holders(connection: Connection, rows: Sequence[Holder]) -> None:
    bulk.insert_new(connection, draws, rows)


def take_holders(
    connection: Connection, experiment: Experiment, positions: Collection[Position]
) -> list[Holder]:
    """Deletes and returns the holders of these deferred decisions."""
    own = delete(draws).filter_by(experiment_id=experiment.id).returning(draws)
    pages = (connection.execute(own.where(wanted)) for wanted in at_positions(draws, positions))
    return [Holder._make(row) for page in pages for row in page]


def give_trials(connection: Connection, experiment: Experiment, owners: list[tuple[Position, str]]) -> None:
    """Sets the user id of the trial at each position, unless that user already has a trial."""
    other = trials.alias()
    is_free = ~exists().where(other.c.experiment_id == experiment.id, other.c.user_id == bindparam("owner"))
    statement = update(trials).filter_by(
        experiment_id=experiment.id, decided_at_ms=bindparam("at_ms"), nonce=bindparam("of_nonce")
    )
    if rows := [{"at_ms": at_ms, "of_nonce": nonce, "owner": owner} for (at_ms, nonce), owner in owners]:
        connection.execute(statement.where(is_free).values(user_id=bindparam("owner")), rows)


def read_links(connection: Connection, experiment: Experiment, after: Position) -> list[tuple[str, Trial]]:
    """Returns a page of (device id, linked trial), for the trials that follow `after`."""
    in_page, _ = page_after(connection, links, links.c.experiment_id == experiment.id, after, PAGE_TRIALS)
    query = select(links.c.anonymous_id, trials).join_from(links, trials, same_decision(links, trials))
    return [(device_id, Trial._make(trial)) for device_id, *trial in connection.execute(query.where(in_page))]


def read_holders(connection: Connection, experiment: Experiment, after: Position) -> list[Holder]:
    in_page, _ = page_after(connection, draws, draws.c.experiment_id == experiment.id, after, PAGE_TRIALS)
    return list(map(Holder._make, connection.execute(select(draws).where(in_page))))


def oldest_deferred(
    connection: Connection, experiment: Experiment, through_ms: int, limit: int
) -> list[bytes]:
    """Returns the oldest deferred decisions up to `through_ms`, as encoded assignments, one per holder."""
    query = select(draws.c.draw).filter_by(experiment_id=experiment.id).order_by(draws.c.decided_at_ms)
    return list(connection.scalars(query.where(draws.c.decided_at_ms <= through_ms).limit(limit)))


def first_deferred_time(connection: Connection, experiment: Experiment) -> int | None:
    query = select(func.min(draws.c.decided_at_ms)).where(draws.c.experiment_id == experiment.id)
    first_ms: int | None = connection.scalar(query)
    return first_ms


def count(connection: Connection, experiment: Experiment) -> VisitorCounts:
    rows = partial(count_rows, connection, experiment)
    has_own = exists().where(
        trials.c.experiment_id == experiment.id, trials.c.user_id == links.c.anonymous_id
    )
    users = rows(trials, trials.c.user_id.is_not(None)) + rows(links, ~has_own)
    return VisitorCounts(users, rows(links), rows(trials, trials.c.deferred.is_not(None)), rows(draws))


def trial_of_user(connection: Connection, experiment: Experiment, user_id: str) -> Trial | None:
    """Returns the trial of a user or device: its own, or else the trial that it is linked to."""
    own = select(trials).filter_by(experiment_id=experiment.id, user_id=user_id)
    linked = select(trials).join(links, same_decision(links, trials))
    linked = linked.where(links.c.experiment_id == experiment.id, links.c.anonymous_id == user_id)
    row = connection.execute(own).first() or connection.execute(linked).first()
    return None if row is None else Trial._make(row)
