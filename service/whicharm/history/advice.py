"""Keeps each experiment's cohorts, and turns them and its ledger into advice for the workers."""

import numpy as np
from sqlalchemy import Connection, delete, insert, select, update

from whicharm.analysis.arrays import Packed
from whicharm.analysis.cohorts import Cohorts
from whicharm.history import ledgers, progress, recent, tables
from whicharm.history.progress import Progress
from whicharm.model.advice import Advice, Weights
from whicharm.model.experiment import Experiment

# As `advise_at_ms`, this goes ahead of the routine renewals.
SOON = 0
_SOONEST_MS, _LATEST_MS = 1000, 30_000
# Wide experiments wait longer, so that none takes much of the writer's time.
_MS_A_CELL = 2


def cohorts_of(connection: Connection, experiment: Experiment, done: Progress, now_ms: int) -> Cohorts:
    stored = connection.scalar(
        select(tables.cohorts.c.sums).where(tables.cohorts.c.experiment_id == experiment.id)
    )
    cohorts = Cohorts(experiment.shape) if stored is None else Cohorts.from_bytes(stored, experiment.shape)
    recent.fold(cohorts, recent.read(connection, done), now_ms)
    return cohorts


def of(connection: Connection, experiment: Experiment, now_ms: int, cohorts: Cohorts | None = None) -> Advice:
    cohorts = cohorts or cohorts_of(connection, experiment, progress.read(connection, experiment), now_ms)
    beaten = []
    if experiment.definition.goal == "decide":
        beaten = np.flatnonzero(ledgers.read(connection, experiment).beaten(experiment.enabled)).tolist()
    if not len(cohorts.starts_ms):
        return Advice(beaten)
    weighed = cohorts.weigh(now_ms, experiment.window_ms, experiment.half_life_ms)
    arrays = (cohorts.sums.sum(0), weighed.sums, weighed.undue, weighed.arrivals)
    # They are over the whole run, which says nothing of evidence that has faded.
    shifts = ledgers.stored_shifts(connection, experiment) if experiment.half_life_ms is None else None
    return Advice(beaten, Weights(now_ms, *map(Packed.of, arrays)), shifts)


def renew(connection: Connection, experiment: Experiment, now_ms: int) -> Advice:
    """Folds the recent notes into the stored cohorts, and returns the advice that follows."""
    done = progress.read(connection, experiment)
    cohorts = cohorts_of(connection, experiment, done, now_ms)
    store(connection, experiment, cohorts)
    recent.clear(connection, done)
    done.advise_at_ms, done.advise_after_ms = None, now_ms + _pause_ms(experiment, cohorts, now_ms)
    progress.write(connection, [done])
    return of(connection, experiment, now_ms, cohorts)


def renew_soon(connection: Connection, experiment: Experiment) -> None:
    own = update(tables.progress).where(tables.progress.c.experiment_id == experiment.id)
    connection.execute(own.values(advise_at_ms=SOON))


def store(connection: Connection, experiment: Experiment, cohorts: Cohorts) -> None:
    connection.execute(delete(tables.cohorts).where(tables.cohorts.c.experiment_id == experiment.id))
    connection.execute(insert(tables.cohorts), {"experiment_id": experiment.id, "sums": cohorts.to_bytes()})


def _pause_ms(experiment: Experiment, cohorts: Cohorts, now_ms: int) -> int:
    """Weights move slowly in an old experiment, unless its evidence fades."""
    age_ms = now_ms - cohorts.starts_ms.min(initial=now_ms)
    wanted_ms = min(age_ms / 50, (experiment.half_life_ms or age_ms) / 10, _LATEST_MS)
    return int(max(wanted_ms, _SOONEST_MS, _MS_A_CELL * experiment.shape[0] * experiment.shape[1]))
