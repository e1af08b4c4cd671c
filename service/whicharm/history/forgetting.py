"""Takes users and whole experiments out of the history."""

from sqlalchemy import Connection, delete, select, update

from whicharm.history.tables import experiments, rewards, set_aside, trials
from whicharm.model.experiment import Experiment

_TRIALS_AT_ONCE = 50_000


def unlink_user(connection: Connection, shard: int, user_id: str) -> None:
    in_shard = select(experiments.c.id).where(experiments.c.shard == shard)
    for table in (trials, set_aside):
        own = (table.c.user_id == user_id, table.c.experiment_id.in_(in_shard))
        connection.execute(update(table).where(*own).values(user_id=None))


def knows_user(connection: Connection, user_id: str, before_ms: int) -> bool:
    query = select(trials.c.nonce).where(trials.c.user_id == user_id, trials.c.decided_at_ms < before_ms)
    return connection.execute(query.limit(1)).first() is not None


def delete_oldest(connection: Connection, experiment: Experiment) -> bool:
    """One short transaction's worth of a long history. Says whether it was that long."""
    times = select(trials.c.decided_at_ms).where(trials.c.experiment_id == experiment.id)
    through_ms = connection.scalar(times.order_by(trials.c.decided_at_ms).offset(_TRIALS_AT_ONCE).limit(1))
    if through_ms is None:
        return False
    for table in (rewards, trials):
        connection.execute(
            delete(table).where(table.c.experiment_id == experiment.id, table.c.decided_at_ms <= through_ms)
        )
    return True
