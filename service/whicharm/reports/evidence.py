"""Reads from the history what the statistics need: the evidence snapshot, and the posterior."""

import numpy as np

from whicharm.history import progress, sequential_tests
from whicharm.history.cohorts import read_cohorts
from whicharm.history.database import Connection
from whicharm.model.experiment import Experiment
from whicharm.stats.cohorts import Cohorts
from whicharm.stats.evidence import Allocator
from whicharm.stats.snapshot import EvidenceSnapshot, Reading, Settings, Timeline


def snapshot_of(
    connection: Connection,
    experiment: Experiment,
    now_ms: int,
    cohorts: Cohorts | None = None,
    fit: bool = False,
) -> EvidenceSnapshot:
    """Returns what an allocation needs from the history. Pass the cohorts if they are read already."""
    cohorts = cohorts or read_cohorts(connection, experiment, progress.read(connection, experiment), now_ms)
    beaten = []
    if experiment.definition.goal == "decide":
        test = sequential_tests.read(connection, experiment)
        beaten = np.flatnonzero(test.beaten(experiment.enabled)).tolist()
    return EvidenceSnapshot.of(cohorts, Settings.of(experiment), now_ms, beaten, fit)


def allocator_of(connection: Connection, experiment: Experiment, now_ms: int, cohorts: Cohorts) -> Allocator:
    """Returns the posterior and the allocation that follow from the history as it is now."""
    snapshot = snapshot_of(connection, experiment, now_ms, cohorts, fit=True)
    return Allocator(Timeline(snapshot, Settings.of(experiment), [Reading(now_ms, cohorts.totals())]))
