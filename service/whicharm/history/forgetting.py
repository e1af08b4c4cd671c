"""Takes users and deleted experiments out of the history."""

from sqlalchemy import Connection, delete, select, tuple_, union, update

from whicharm.history import tables
from whicharm.history.tables import deletions, experiments, set_aside, shards, trials
from whicharm.model.experiment import new_token

_ROWS_AT_ONCE = 5000


def unlink_user(connection: Connection, shard: int, user_id: str) -> None:
    in_shard = union(
        select(experiments.c.id).where(experiments.c.shard == shard),
        select(deletions.c.experiment_id).where(deletions.c.shard == shard),
    )
    for table in (trials, set_aside):
        own = (table.c.user_id == user_id, table.c.experiment_id.in_(in_shard))
        connection.execute(update(table).where(*own).values(user_id=None))
    connection.execute(update(shards).where(shards.c.shard == shard).values(erasure=new_token()))


def knows_user(connection: Connection, user_id: str, before_ms: int) -> bool:
    query = select(trials.c.nonce).where(trials.c.user_id == user_id, trials.c.decided_at_ms < before_ms)
    return connection.execute(query.limit(1)).first() is not None


def is_purging(connection: Connection, shard: int) -> bool:
    return connection.execute(select(deletions).filter_by(shard=shard).limit(1)).first() is not None


def purge(connection: Connection, experiment_id: int) -> None:
    """Deletes some more rows of a deleted experiment, and with the last of them its row in `deletions`."""
    for table in tables.PURGED:
        own = table.c.experiment_id == experiment_id
        key = [column for column in table.primary_key if column.name != "experiment_id"]
        last = select(*key).where(own).order_by(*key).offset(_ROWS_AT_ONCE).limit(1)
        if key and (row := connection.execute(last).first()):
            connection.execute(delete(table).where(own, tuple_(*key) <= tuple(row)))
            return
        connection.execute(delete(table).where(own))
    connection.execute(delete(deletions).where(deletions.c.experiment_id == experiment_id))
