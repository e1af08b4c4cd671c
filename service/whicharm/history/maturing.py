"""Closes trials whose window has passed."""

from sqlalchemy import Connection, select, update

from whicharm.history import ledgers, progress, records
from whicharm.history.progress import Progress
from whicharm.history.tables import totals, trials
from whicharm.history.totals import Increments
from whicharm.model.experiment import IN_FLIGHT_MS, Experiment

# Keeps a transaction short. Whatever is left stays due.
_TRIALS_AT_ONCE = 5000


def due_at(experiment: Experiment, decided_at_ms: int) -> int:
    return decided_at_ms + experiment.window_ms + IN_FLIGHT_MS


def mature(connection: Connection, experiment: Experiment, complete_at_ms: int) -> bool:
    """Says whether it reached a checkpoint. The history must hold the shard's events up to that time."""
    done = progress.read(connection, experiment)
    _close(connection, experiment, done, complete_at_ms - experiment.window_ms - IN_FLIGHT_MS)
    progress.write(connection, [done])
    return ledgers.advance(connection, experiment, done.matured, done.matured_through_ms)


def rewind(connection: Connection, done: Progress) -> None:
    """Has all trials mature again, from the first. The caller stores `done`."""
    connection.execute(update(totals).where(totals.c.experiment_id == done.experiment_id).values(expired=0))
    ledgers.clear(connection, done.experiment_id)
    done.matured, done.matured_through_ms, done.due_at_ms = 0, 0, 1


def _close(connection: Connection, experiment: Experiment, done: Progress, through_ms: int) -> None:
    from_ms = done.matured_through_ms
    times = select(trials.c.decided_at_ms).where(trials.c.experiment_id == experiment.id)
    ahead = times.where(trials.c.decided_at_ms > from_ms, trials.c.decided_at_ms <= through_ms)
    stop_ms = connection.scalar(ahead.order_by(trials.c.decided_at_ms).offset(_TRIALS_AT_ONCE).limit(1))
    done.matured_through_ms = max(from_ms, stop_ms or through_ms)

    increments = Increments()
    for page in records.pages(connection, experiment, records.end_of(from_ms), done.matured_through_ms):
        done.matured += len(page)
        for record in page:
            if record.reward is None:
                increments[experiment.id, record.segment, record.variant].expired += 1
    increments.store(connection)

    next_ms = records.first_time(connection, experiment, after_ms=done.matured_through_ms)
    done.due_at_ms = None if next_ms is None else due_at(experiment, next_ms)
