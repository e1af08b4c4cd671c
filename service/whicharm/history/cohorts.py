"""Stores each experiment's cohorts, and the updates that have yet to be folded into them.

Updates are only appended, to the table `recent`: one growing value would be rewritten in every round.
"""

from collections.abc import Iterable

from sqlalchemy import delete, insert, select

from whicharm.history import bulk, tables
from whicharm.history.database import Connection
from whicharm.history.progress import Progress
from whicharm.history.tables import recent
from whicharm.model.experiment import Experiment
from whicharm.stats.cohorts import Cohorts

# Every report folds the updates in, so past this size the writer does it without waiting.
_LONG_BYTES = 500_000


def read_cohorts(connection: Connection, experiment: Experiment, progress: Progress, now_ms: int) -> Cohorts:
    """Returns the stored cohorts, with the updates folded in."""
    stored = connection.scalar(select(tables.cohorts.c.sums).filter_by(experiment_id=experiment.id))
    cohorts = Cohorts(experiment.shape) if stored is None else Cohorts.from_bytes(stored, experiment.shape)
    cohorts.kept_start_ms = progress.refine_from_ms
    if progress.recent_bytes:
        updates = select(recent.c.notes).filter_by(experiment_id=experiment.id).order_by(recent.c.start)
        cohorts.fold(b"".join(connection.scalars(updates)), now_ms)
    return cohorts


def write_cohorts(connection: Connection, progress: Progress, cohorts: Cohorts) -> None:
    """Replaces the stored cohorts and their updates. The caller stores `progress`."""
    for table in (tables.cohorts, recent):
        connection.execute(delete(table).filter_by(experiment_id=progress.experiment_id))
    connection.execute(insert(tables.cohorts).values((progress.experiment_id, cohorts.to_bytes())))
    progress.recent_bytes = 0


def append_updates(connection: Connection, added: Iterable[tuple[Progress, bytes]]) -> None:
    """Stores cohort updates, and schedules the job `weigh`. The caller stores each progress."""
    rows = []
    for progress, updates in added:
        rows.append((progress.experiment_id, progress.recent_bytes, updates))
        progress.recent_bytes += len(updates)
        progress.advise_at_ms = 1 if progress.recent_bytes > _LONG_BYTES else progress.advise_after_ms
    bulk.insert_or_skip(connection, recent, rows)
