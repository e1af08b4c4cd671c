"""The job `weigh`: renews the snapshot from which the workers compute their allocations."""

import numpy as np
from msgspec.structs import replace

from whicharm.history import jobs, progress, recaps, sequential_tests, totals
from whicharm.history.cohorts import read_cohorts, write_cohorts
from whicharm.history.database import Connection
from whicharm.history.jobs import LONGEST_PAUSE_MS
from whicharm.learners.config import LearnerConfig
from whicharm.learners.registry import LEARNERS
from whicharm.learners.snapshot import Snapshot
from whicharm.live import loading
from whicharm.model.experiment import Experiment
from whicharm.stats.cohorts import Cohorts
from whicharm.writer.jobs import Turn
from whicharm.writer.notices import request_announcement

_SOONEST_MS, _LATEST_MS = 1000, 30_000
# The pause grows with strata * variants * metrics, so that no experiment takes much of the writer's time.
_MS_A_CELL = 2


def weigh(turn: Turn) -> None:
    """Adds the waiting updates to the cohorts, and publishes a new snapshot to Redis."""
    connection, experiment, now_ms = turn.connection, turn.read_experiment(), turn.now_ms
    jobs.clear_request(connection, experiment, "weigh")
    state = progress.read(connection, experiment)
    cohorts, *further = read_cohorts(connection, experiment, state, now_ms)
    write_cohorts(connection, state, [cohorts, *further])
    state.weigh_at_ms = None
    state.weigh_after_ms = now_ms + _pause_ms(experiment, cohorts, now_ms)
    progress.write(connection, state)
    # Workers date what they count beyond a snapshot from its time. Were that later than the history's end,
    # the trials in the backlog would seem too young to count, while their rewards counted in full.
    as_of_ms = min(int(cohorts.means_ms.max(initial=turn.complete_at_ms)), now_ms)
    loading.set_snapshot(turn.store, experiment, snapshot_of(connection, experiment, as_of_ms, cohorts))
    recaps.outdate(connection, experiment.id)
    request_announcement(connection, experiment)


def snapshot_of(
    connection: Connection, experiment: Experiment, now_ms: int, cohorts: Cohorts | None = None
) -> Snapshot:
    """Returns the learner's fit of the main metric, with the beaten variants if the goal is `decide`.

    Reads that metric's `cohorts` from SQL if they are not given.
    """
    if cohorts is None:
        (cohorts,) = read_cohorts(connection, experiment, progress.read(connection, experiment), now_ms, 1)
    config = LearnerConfig.of(experiment, experiment.metric)
    stored, learner = totals.read(connection, experiment), LEARNERS[experiment.definition.learner]
    snapshot = learner.fit(config, cohorts, stored.counts, stored.extremes, now_ms)
    snapshot = replace(snapshot, retired=len(experiment.retired_names))
    if config.goal != "decide":
        return snapshot  # no other goal asks which variants are beaten
    beaten = sequential_tests.read_beats(connection, experiment)[experiment.roster.enabled].any(0)
    return replace(snapshot, beaten=np.flatnonzero(beaten).tolist())


def _pause_ms(experiment: Experiment, cohorts: Cohorts, now_ms: int) -> int:
    """Returns how long to wait before weighing again.

    An older experiment waits longer, since the workers add new counts to the last snapshot meanwhile.
    """
    age_ms = now_ms - cohorts.starts_ms.min(initial=now_ms)
    wanted_ms = min(age_ms / 10, (experiment.half_life_ms or age_ms) / 10, _LATEST_MS)
    cells = experiment.shape[0] * experiment.shape[1] * len(experiment.metrics)
    return int(max(wanted_ms, _SOONEST_MS, min(_MS_A_CELL * cells, LONGEST_PAUSE_MS)))
