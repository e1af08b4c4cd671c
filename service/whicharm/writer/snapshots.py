"""Fits an experiment's learner to the history, for the workers to allocate from."""

import numpy as np
from msgspec.structs import replace

from whicharm.history import ledgers, progress
from whicharm.history.cohorts import read_cohorts
from whicharm.history.database import Connection
from whicharm.learners.config import LearnerConfig
from whicharm.learners.registry import LEARNERS
from whicharm.learners.snapshot import Snapshot
from whicharm.model.experiment import Experiment
from whicharm.stats.cohorts import Cohorts


def snapshot_of(
    connection: Connection, experiment: Experiment, now_ms: int, cohorts: Cohorts | None = None
) -> Snapshot:
    """Returns what an allocation needs from the history. Pass the cohorts if they are read already."""
    if cohorts is None:
        (cohorts,) = read_cohorts(connection, experiment, progress.read(connection, experiment), now_ms, 1)
    config = LearnerConfig.of(experiment, experiment.metric)
    snapshot = LEARNERS[experiment.definition.learner].fit(config, cohorts, now_ms)
    if config.goal != "decide":
        return snapshot  # no other goal asks which variants are beaten
    test = ledgers.read(connection, experiment, experiment.metric).test
    return replace(snapshot, beaten=np.flatnonzero(test.beaten(experiment.roster.enabled)).tolist())
