"""Stores each metric's cohorts, and the updates that have yet to be folded into them.

Updates are appended to the table `recent`, so that storing a batch of events need not rewrite the cohorts.
"""

from collections.abc import Iterable

from sqlalchemy import delete, select

from whicharm.history import bulk, jobs, tables
from whicharm.history.changes import split_changes_ms
from whicharm.history.database import Connection
from whicharm.history.progress import Progress, read, write
from whicharm.history.tables import recent
from whicharm.model.experiment import Experiment
from whicharm.stats.cohorts import Cohorts
from whicharm.stats.offers import Offers

# Every report folds the waiting updates in, so past this size the writer does so without its usual pause.
_LONG_BYTES = 500_000
# Bounds the memory for a very long queue of updates, such as a migration leaves.
_BYTES_AT_ONCE = 4_000_000


def read_cohorts(
    connection: Connection,
    experiment: Experiment,
    progress: Progress,
    now_ms: int,
    metrics: int | None = None,
) -> list[Cohorts]:
    """Returns the cohorts of the first `metrics` metrics (by default all), with the updates folded in."""
    count, shape = metrics or len(experiment.metrics), experiment.shape
    query = select(tables.cohorts.c.metric, tables.cohorts.c.sums).filter_by(experiment_id=experiment.id)
    by_metric = [Cohorts(shape) for _ in range(count)]
    for metric, stored in connection.execute(query.where(tables.cohorts.c.metric < count)):
        by_metric[metric] = Cohorts.from_bytes(stored, shape)
    changes_ms = split_changes_ms(connection, experiment)
    for cohorts in by_metric:
        cohorts.set_phases(changes_ms)
    pieces = select(recent.c.notes).filter_by(experiment_id=experiment.id).order_by(recent.c.start)
    for start in range(0, progress.recent_bytes, _BYTES_AT_ONCE):
        batch = pieces.where(recent.c.start.between(start, start + _BYTES_AT_ONCE - 1))
        updates = b"".join(connection.scalars(batch))
        for metric, cohorts in enumerate(by_metric):
            cohorts.fold(updates, experiment.roster, now_ms, metric)
    return by_metric


def write_cohorts(connection: Connection, progress: Progress, by_metric: list[Cohorts]) -> None:
    """Stores every metric's cohorts, and deletes the waiting updates. The caller stores `progress`."""
    for table in (tables.cohorts, recent):
        connection.execute(delete(table).filter_by(experiment_id=progress.experiment_id))
    rows = [(progress.experiment_id, metric, cohorts.to_bytes()) for metric, cohorts in enumerate(by_metric)]
    bulk.insert_or_skip(connection, tables.cohorts, rows)
    progress.recent_bytes = 0


def keep_slots(connection: Connection, experiment: Experiment, kept: list[int], now_ms: int) -> None:
    """Renumbers the cohorts and their offers. It folds the waiting updates in first, as they name offers."""
    progress = read(connection, experiment)
    by_metric = read_cohorts(connection, experiment, progress, now_ms)
    offers = Offers(experiment.shape, progress.offers)
    numbers = offers.keep(kept)
    for cohorts in by_metric:
        cohorts.keep(kept, numbers)
    write_cohorts(connection, progress, by_metric)
    progress.offers = offers.to_text()
    write(connection, progress)


def append_updates(connection: Connection, added: Iterable[tuple[Experiment, Progress, bytes]]) -> None:
    """Stores each experiment's encoded updates, and schedules `weigh`. The caller stores each progress."""
    rows = []
    for experiment, progress, updates in added:
        rows.append((experiment.id, progress.recent_bytes, updates))
        progress.recent_bytes += len(updates)
        progress.schedule_weighing()
        if progress.recent_bytes > _LONG_BYTES:
            jobs.request(connection, experiment, "weigh")
    bulk.insert_or_skip(connection, recent, rows)
