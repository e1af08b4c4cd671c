"""Stores each metric's cohorts, and the updates that have yet to be folded into them.

Updates are only appended, to the table `recent`: one growing value would be rewritten in every round.
"""

from collections.abc import Iterable

from sqlalchemy import delete, select

from whicharm.history import bulk, tables
from whicharm.history.database import Connection
from whicharm.history.progress import Progress, weigh_soon
from whicharm.history.tables import recent
from whicharm.model.experiment import Experiment
from whicharm.stats.cohorts import Cohorts

# Every report folds the updates in, so past this size the writer does it without waiting.
_LONG_BYTES = 500_000


def read_cohorts(
    connection: Connection,
    experiment: Experiment,
    progress: Progress,
    now_ms: int,
    metrics: int | None = None,
) -> list[Cohorts]:
    """Returns each metric's cohorts with the updates folded in, or only those of the first so many."""
    count, shape = metrics or len(experiment.metrics), experiment.shape
    query = select(tables.cohorts.c.metric, tables.cohorts.c.sums).filter_by(experiment_id=experiment.id)
    by_metric = [Cohorts(shape) for _ in range(count)]
    for metric, stored in connection.execute(query.where(tables.cohorts.c.metric < count)):
        by_metric[metric] = Cohorts.from_bytes(stored, shape)
    by_metric[0].kept_start_ms = progress.refine_from_ms
    if progress.recent_bytes:
        pieces = select(recent.c.notes).filter_by(experiment_id=experiment.id).order_by(recent.c.start)
        updates = b"".join(connection.scalars(pieces))
        for metric, cohorts in enumerate(by_metric):
            cohorts.fold(updates, now_ms, metric)
    return by_metric


def write_cohorts(connection: Connection, progress: Progress, by_metric: list[Cohorts]) -> None:
    """Replaces every metric's stored cohorts, and their updates. The caller stores `progress`."""
    for table in (tables.cohorts, recent):
        connection.execute(delete(table).filter_by(experiment_id=progress.experiment_id))
    rows = [(progress.experiment_id, metric, cohorts.to_bytes()) for metric, cohorts in enumerate(by_metric)]
    bulk.insert_or_skip(connection, tables.cohorts, rows)
    progress.recent_bytes = 0


def append_updates(connection: Connection, added: Iterable[tuple[Experiment, Progress, bytes]]) -> None:
    """Stores each experiment's encoded updates, and schedules `weigh`. The caller stores each progress."""
    rows = []
    for experiment, progress, updates in added:
        rows.append((experiment.id, progress.recent_bytes, updates))
        progress.recent_bytes += len(updates)
        progress.schedule_weighing()
        if progress.recent_bytes > _LONG_BYTES:
            weigh_soon(connection, experiment)
    bulk.insert_or_skip(connection, recent, rows)
