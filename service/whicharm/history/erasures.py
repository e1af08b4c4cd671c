"""Finds all of a person's ids, and takes them out of the history."""

from collections.abc import Collection, Sequence

from sqlalchemy import BindParameter, FromClause, Table, bindparam, delete, select, tuple_, union, update

from whicharm.history import breakdowns, bulk, links, shards, tables
from whicharm.history.database import Condition, Connection
from whicharm.history.tables import (
    contexts,
    deletions,
    draws,
    experiments,
    models,
    set_aside,
    sticky_users,
    trials,
)

_IDS = "user_id", "anonymous_id"


def ids_of(connection: Connection, user_id: str) -> set[str]:
    """Returns `user_id`, the ids linked to it, and any ids saved for it by `start`."""
    noted = connection.scalars(select(tables.erasures.c.user_id).filter_by(requested=user_id))
    return links.ids_to_erase(connection, user_id).union(noted)


def start(connection: Connection, user_id: str, linked: Collection[str]) -> None:
    """Saves the ids linked to a user, so that a retried erasure finds them after the links are deleted."""
    bulk.insert_or_skip(connection, tables.erasures, [(user_id, each) for each in linked if each != user_id])


def end(connection: Connection, user_id: str) -> None:
    if connection.execute(delete(tables.erasures).filter_by(requested=user_id)).rowcount:
        shards.note_erasure(connection, 0)


def knows_any(connection: Connection, user_ids: Sequence[str], before_ms: int) -> bool:
    """Returns whether one of the ids has a trial or a deferred decision from before that time."""
    earlier = (
        select(column).where(column.in_(user_ids), column.table.c.decided_at_ms < before_ms)
        for column in (*trials.c[_IDS], *sticky_users.c[_IDS], draws.c.user_id)
    )
    return any(connection.execute(query.limit(1)).first() for query in earlier)


def unlink(connection: Connection, shard: int, user_ids: Sequence[str]) -> None:
    """Deletes the ids' contexts and deferred decisions in one shard, and anonymises their trials."""
    in_shard = union(
        select(experiments.c.id).where(experiments.c.shard == shard),
        select(deletions.c.experiment_id).where(deletions.c.shard == shard),
    )

    # One parameter, which SQLAlchemy handles far faster than the plain list.
    ids: BindParameter[Sequence[str]] = bindparam("ids", user_ids, expanding=True)

    def theirs(table: FromClause, column: str = "user_id") -> Condition:
        return table.c[column].in_(ids) & table.c.experiment_id.in_(in_shard)

    def of_their_decisions(table: Table, found_in: Table) -> Condition:
        key, own = trials.primary_key.columns.keys(), found_in.alias()
        decisions = select(*(own.c[name] for name in key)).where(theirs(own))
        return tuple_(*(table.c[name] for name in key)).in_(decisions)

    # A trial goes with the id that started it, as it does in Redis.
    for table in (trials, sticky_users):
        handing_back = update(table).values(user_id=table.c.anonymous_id, anonymous_id=None)
        # Adding 0 stops SQLite from reading whole experiments.
        connection.execute(
            handing_back.where(table.c.anonymous_id.in_(ids), (table.c.experiment_id + 0).in_(in_shard))
        )
        connection.execute(handing_back.where(theirs(table), table.c.anonymous_id.is_not(None)))
    cleared = update(contexts).where(of_their_decisions(contexts, trials)).values(context=None)
    erased_in = connection.scalars(cleared.returning(contexts.c.experiment_id)).all()
    breakdowns.note_erased(connection, erased_in)
    # A model may hold the contexts' values, so it is fitted again.
    affected = set(erased_in)
    fitted, predictors = models.c.experiment_id.in_(affected), tables.predictors
    connection.execute(update(predictors).where(predictors.c.experiment_id.in_(affected)).values(model=None))
    connection.execute(update(models).where(fitted).values(erasures=models.c.erasures + 1, due_trials=0))
    # An exposed one stays without its user, as it does in Redis.
    connection.execute(delete(sticky_users).where(theirs(sticky_users), sticky_users.c.deferred.is_(None)))
    for table in (trials, sticky_users, set_aside):
        connection.execute(update(table).where(theirs(table)).values(user_id=None))
    for table in (contexts, draws):
        connection.execute(delete(table).where(of_their_decisions(table, draws)))
    shards.note_erasure(connection, shard)
