"""Reads from the history what the statistics need: the evidence snapshot, and matured trials in blocks."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from whicharm.history import progress, sequential_tests
from whicharm.history.cohorts import read_cohorts
from whicharm.history.database import Connection
from whicharm.history.trials import PAGE_TRIALS, allocations_of, read_outcomes
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Tally
from whicharm.model.trial import Position, Trial
from whicharm.stats.delay import Cohorts
from whicharm.stats.evidence import DelayAdjustedSums, EvidenceSnapshot
from whicharm.stats.sequential_test import SequentialTest
from whicharm.stats.sums import Block, Packed, Sums

# Keeps a transaction short.
_PREVIEW_TRIALS = 50_000


def snapshot_of(
    connection: Connection, experiment: Experiment, now_ms: int, cohorts: Cohorts | None = None
) -> EvidenceSnapshot:
    """Returns what an allocation needs from the history. Pass the cohorts if they are read already."""
    cohorts = cohorts or read_cohorts(connection, experiment, progress.read(connection, experiment), now_ms)
    beaten = []
    if experiment.definition.goal == "decide":
        test = sequential_tests.read(connection, experiment)
        beaten = np.flatnonzero(test.beaten(experiment.enabled)).tolist()
    if not len(cohorts.starts_ms):
        return EvidenceSnapshot(beaten)
    weighed = cohorts.weigh(now_ms, experiment.metric.window_ms, experiment.half_life_ms)
    covered = Packed.of(tuple(sums.sum(0) for sums in cohorts.sums))
    # A shift is measured over the whole run, so it does not apply to evidence that fades.
    shift = sequential_tests.read_shift(connection, experiment) if experiment.is_lasting else None
    packed = (Packed.of(sums) for sums in weighed)
    return EvidenceSnapshot(beaten, DelayAdjustedSums(now_ms, covered, *packed), shift)


def feed(
    connection: Connection,
    experiment: Experiment,
    test: SequentialTest,
    after: Position,
    most: int,
    through_ms: int,
) -> Position:
    """Adds trials to the test, a checkpoint at a time, up to `most` in all. Returns the last one added."""
    while test.checkpoint <= most:
        wanted = test.checkpoint - test.judged_trials
        if len(outcomes := read_outcomes(connection, experiment, after, through_ms, wanted)) < wanted:
            break
        for start in range(0, wanted, PAGE_TRIALS):
            for block in _blocks(connection, experiment, outcomes[start : start + PAGE_TRIALS]):
                test.add(block)
        test.judge()
        after = outcomes[-1][0].position
    return after


def preview(connection: Connection, experiment: Experiment, through_ms: int) -> SequentialTest:
    """Returns the test with the next trials added, matured or not. It proves nothing, and is never stored."""
    test = sequential_tests.read(connection, experiment)
    _, after = sequential_tests.read_checkpoint(connection, experiment)
    feed(connection, experiment, test, after, test.judged_trials + _PREVIEW_TRIALS, through_ms)
    return test


def _blocks(
    connection: Connection, experiment: Experiment, outcomes: list[tuple[Trial, Tally]]
) -> Iterator[Block]:
    metric, variants = experiment.metric, len(experiment.enabled)
    groups: defaultdict[int, list[tuple[Trial, Tally]]] = defaultdict(list)
    for outcome in outcomes:
        groups[outcome[0].allocation_id].append(outcome)
    allocations = allocations_of(connection, experiment, (trial for trial, _ in outcomes))
    for allocation_id, group in groups.items():
        allocation = np.full(variants, np.nan)  # a variant that was added later was not on offer
        allocation[: len(allocations[allocation_id])] = allocations[allocation_id]
        served = np.array([trial.variant for trial, _ in group])
        rewards = np.array(
            [metric.missing if tally.reward is None else metric.rescale(tally.reward) for _, tally in group]
        )
        yield Block(allocation, Sums.by_variant(served, rewards, variants), group[0][0].segment)
