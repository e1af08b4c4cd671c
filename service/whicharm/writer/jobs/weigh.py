"""The job `weigh`: renews the evidence snapshot that the workers allocate from."""

from whicharm.history import jobs, progress
from whicharm.history.cohorts import read_cohorts, write_cohorts
from whicharm.history.jobs import LONGEST_PAUSE_MS
from whicharm.live import loading
from whicharm.model.experiment import Experiment
from whicharm.stats.cohorts import Cohorts
from whicharm.writer.jobs.turn import Turn
from whicharm.writer.notices import request_announcement
from whicharm.writer.snapshots import snapshot_of

_SOONEST_MS, _LATEST_MS = 1000, 30_000
# Wide experiments wait longer, so that none takes much of the writer's time.
_MS_A_CELL = 2


def weigh(turn: Turn) -> None:
    """Folds the pending cohort updates in, and publishes the resulting evidence snapshot to Redis."""
    connection, experiment, now_ms = turn.connection, turn.read_experiment(), turn.now_ms
    state = progress.read(connection, experiment)
    cohorts, *further = read_cohorts(connection, experiment, state, now_ms)
    write_cohorts(connection, state, [cohorts, *further])
    state.weigh_at_ms = None
    state.weigh_after_ms = now_ms + _pause_ms(experiment, cohorts, now_ms)
    progress.write(connection, state)
    loading.set_snapshot(turn.store, experiment, snapshot_of(connection, experiment, now_ms, cohorts))
    request_announcement(connection, experiment)


def weigh_on_request(turn: Turn) -> None:
    weigh(turn)
    jobs.clear_request(turn.connection, turn.read_experiment(), "weigh")


def _pause_ms(experiment: Experiment, cohorts: Cohorts, now_ms: int) -> int:
    """Returns how long to wait before weighing again.

    An older experiment waits longer, since the workers add new counts to the last snapshot meanwhile.
    """
    age_ms = now_ms - cohorts.starts_ms.min(initial=now_ms)
    wanted_ms = min(age_ms / 10, (experiment.half_life_ms or age_ms) / 10, _LATEST_MS)
    cells = experiment.shape[0] * experiment.shape[1] * len(experiment.metrics)
    return int(max(wanted_ms, _SOONEST_MS, min(_MS_A_CELL * cells, LONGEST_PAUSE_MS)))
