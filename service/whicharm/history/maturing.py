"""Closes trials whose window has passed."""

from sqlalchemy import Connection, func, select, update

from whicharm.history import experiments, records, tables
from whicharm.history.tables import progress, totals, trials
from whicharm.history.totals import Increments
from whicharm.model.experiment import Experiment

# A reward stamped just inside the window may still be on its way to Redis.
_IN_FLIGHT_MS = 500
# These keep a transaction short. Whatever is left stays due.
_EXPERIMENTS_AT_ONCE = 20
_TRIALS_AT_ONCE = 20_000


def due_at(experiment: Experiment, decided_at_ms: int) -> int:
    return decided_at_ms + experiment.window_ms + _IN_FLIGHT_MS


def shards_due(connection: Connection, now_ms: int) -> set[int]:
    return set(connection.scalars(select(progress.c.shard).where(progress.c.due_at_ms <= now_ms).distinct()))


def matured_through(connection: Connection, experiment: Experiment) -> int:
    query = select(progress.c.matured_through_ms).where(progress.c.experiment_id == experiment.id)
    return connection.scalar(query) or 0


def mature(connection: Connection, shard: int, complete_at_ms: int) -> None:
    """The history must hold every event that the shard took before `complete_at_ms`."""
    due = select(progress.c.experiment_id).where(
        progress.c.shard == shard, progress.c.due_at_ms <= complete_at_ms
    )
    oldest = due.order_by(progress.c.due_at_ms).limit(_EXPERIMENTS_AT_ONCE)
    for experiment in experiments.where(connection, tables.experiments.c.id.in_(oldest)):
        _mature(connection, experiment, complete_at_ms - experiment.window_ms - _IN_FLIGHT_MS)


def rewind(connection: Connection, experiment_id: int) -> None:
    """Has all trials mature again, from the first."""
    connection.execute(update(totals).where(totals.c.experiment_id == experiment_id).values(expired=0))
    connection.execute(
        update(progress)
        .where(progress.c.experiment_id == experiment_id)
        .values(matured_through_ms=0, due_at_ms=1)
    )


def _mature(connection: Connection, experiment: Experiment, through_ms: int) -> None:
    from_ms = matured_through(connection, experiment)
    times = select(trials.c.decided_at_ms).where(trials.c.experiment_id == experiment.id)
    ahead = times.where(trials.c.decided_at_ms > from_ms, trials.c.decided_at_ms <= through_ms)
    stop_ms = connection.scalar(ahead.order_by(trials.c.decided_at_ms).offset(_TRIALS_AT_ONCE).limit(1))
    through_ms = max(from_ms, stop_ms or through_ms)

    increments = Increments()
    for page in records.pages(connection, experiment, records.end_of(from_ms), through_ms):
        for record in page:
            if record.reward is None:
                increments[experiment.id, record.segment, record.variant].expired += 1
    increments.store(connection)

    later = times.where(trials.c.decided_at_ms > through_ms)
    next_ms = connection.scalar(later.with_only_columns(func.min(trials.c.decided_at_ms)))
    connection.execute(
        update(progress)
        .where(progress.c.experiment_id == experiment.id)
        .values(matured_through_ms=through_ms, due_at_ms=next_ms and due_at(experiment, next_ms))
    )
