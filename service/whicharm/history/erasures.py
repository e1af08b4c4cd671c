"""Finds all of a person's ids, and takes them out of the history."""

from collections.abc import Collection, Sequence

from sqlalchemy import BindParameter, FromClause, Table, bindparam, delete, select, tuple_, union, update

from whicharm.history import breakdowns, bulk, shards, tables
from whicharm.history.database import Condition, Connection
from whicharm.history.tables import contexts, deletions, draws, experiments, links, models, set_aside, trials
from whicharm.history.trials import same_decision


def ids_of(connection: Connection, user_id: str) -> set[str]:
    """Returns `user_id`, the accounts linked to it, their devices, and any ids saved for it by `start`."""
    device, account = draws.alias(), draws.alias()
    pairs = (
        select(trials.c.user_id, links.c.anonymous_id).where(same_decision(links, trials)),
        select(account.c.user_id, device.c.user_id).where(
            same_decision(device, account), device.c.is_device, ~account.c.is_device
        ),
    )

    def partners(of: str, side: int) -> set[str]:
        queries = (query.where(query.selected_columns[side] == of).distinct() for query in pairs)
        return {row[1 - side] for query in queries for row in connection.execute(query)} - {None}

    accounts = {user_id} | partners(user_id, 1)
    noted = connection.scalars(select(tables.erasures.c.user_id).filter_by(requested=user_id))
    return accounts.union(noted, *(partners(each, 0) for each in accounts))


def start(connection: Connection, user_id: str, linked: Collection[str]) -> None:
    """Saves the ids linked to a user, so that a retried erasure finds them after the links are deleted."""
    bulk.insert_or_skip(connection, tables.erasures, [(user_id, each) for each in linked if each != user_id])


def end(connection: Connection, user_id: str) -> None:
    if connection.execute(delete(tables.erasures).filter_by(requested=user_id)).rowcount:
        shards.note_erasure(connection, 0)


def knows_any(connection: Connection, user_ids: Sequence[str], before_ms: int) -> bool:
    """Returns whether one of the ids has a trial, a link or a deferred decision from before that time."""
    earlier = (
        select(column).where(column.in_(user_ids), column.table.c.decided_at_ms < before_ms)
        for column in (trials.c.user_id, draws.c.user_id, links.c.anonymous_id)
    )
    return any(connection.execute(query.limit(1)).first() for query in earlier)


def unlink(connection: Connection, shard: int, user_ids: Sequence[str]) -> None:
    """Deletes the ids' links, contexts and deferred decisions in one shard, and anonymises their trials."""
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

    cleared = update(contexts).where(of_their_decisions(contexts, trials)).values(context=None)
    erased_in = connection.scalars(cleared.returning(contexts.c.experiment_id)).all()
    breakdowns.note_erased(connection, erased_in)
    # A model may hold the contexts' values, so it is fitted again.
    fitted = models.c.experiment_id.in_(set(erased_in))
    connection.execute(update(models).where(fitted).values(erasures=models.c.erasures + 1, due_trials=0))
    for table in (trials, set_aside):
        connection.execute(update(table).where(theirs(table)).values(user_id=None))
    connection.execute(delete(links).where(theirs(links, "anonymous_id")))
    for table in (contexts, draws):
        connection.execute(delete(table).where(of_their_decisions(table, draws)))
    shards.note_erasure(connection, shard)
