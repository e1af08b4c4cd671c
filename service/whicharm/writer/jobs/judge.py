"""The job `judge`: closes the trials whose window has passed, and feeds them to the sequential test."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from whicharm.history import experiments, progress, sequential_tests
from whicharm.history.database import Connection
from whicharm.history.progress import Progress
from whicharm.history.totals import Increments
from whicharm.history.trials import (
    PAGE_TRIALS,
    all_outcomes,
    allocations_of,
    end_of,
    first_time,
    read_outcomes,
)
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Tally
from whicharm.model.trial import Trial
from whicharm.reports.gain import estimate_gain
from whicharm.stats.sums import Block, Sums
from whicharm.writer.jobs.turn import Turn

# Keeps a transaction short. Whatever is left stays due.
_TRIALS_AT_ONCE = 5000


def judge(turn: Turn) -> None:
    connection, experiment = turn.connection, turn.read_experiment()
    state = progress.read(connection, experiment)
    _mature(connection, experiment, state, turn.complete_at_ms - experiment.metric.maturing_ms)
    progress.write(connection, state)
    if _take_checkpoints(connection, experiment, state):
        if experiment.definition.goal == "decide":
            progress.weigh_soon(connection, experiment)
        if experiment.definition.auto_conclude:
            experiments.schedule_review(connection, experiment, 1)


def _mature(connection: Connection, experiment: Experiment, state: Progress, through_ms: int) -> None:
    """Counts the next trials decided up to that time as matured, and those with no reward as expired."""
    from_ms, increments = state.matured_through_ms, Increments()
    stop_ms = first_time(connection, experiment, from_ms, skip=_TRIALS_AT_ONCE)
    state.matured_through_ms = max(from_ms, min(stop_ms or through_ms, through_ms))
    for trial, tally in all_outcomes(connection, experiment, end_of(from_ms), state.matured_through_ms):
        state.matured += 1
        if tally.reward is None:
            increments[experiment.id, trial.segment, trial.variant].expired += 1
    increments.store(connection)
    next_ms = first_time(connection, experiment, state.matured_through_ms)
    state.due_at_ms = None if next_ms is None else next_ms + experiment.metric.maturing_ms


def _take_checkpoints(connection: Connection, experiment: Experiment, state: Progress) -> bool:
    """Judges each checkpoint that the matured trials have reached, and says whether there was one.

    Once every trial has matured no further checkpoint is in sight, so the gain takes in the rest as well.
    """
    checkpoint, start = sequential_tests.read_checkpoint(connection, experiment)
    through_ms, is_last = state.matured_through_ms, state.due_at_ms is None
    if state.matured < checkpoint and not is_last:
        return False
    if experiment.definition.state == "archived":
        # Rewards are ignored once it is archived, so later windows were cut short.
        through_ms = min(through_ms, experiment.state_since_ms - experiment.metric.window_ms)
    test, after = sequential_tests.read(connection, experiment), start
    while test.checkpoint <= state.matured:
        wanted = test.checkpoint - test.judged_trials
        if len(outcomes := read_outcomes(connection, experiment, after, through_ms, wanted)) < wanted:
            break
        for block in _blocks(connection, experiment, outcomes):
            test.add(block)
        test.judge()
        after = outcomes[-1][0].position
    if after != start:
        sequential_tests.write(connection, experiment, test, after)
    if is_last:
        for block in _blocks(
            connection, experiment, list(all_outcomes(connection, experiment, after, through_ms))
        ):
            test.add_to_gain(block)
    if is_last or after != start:
        sequential_tests.write_gain(connection, experiment, estimate_gain(experiment, test))
    return after != start


def _blocks(
    connection: Connection, experiment: Experiment, outcomes: list[tuple[Trial, Tally]]
) -> Iterator[Block]:
    """Yields the trials by the allocation that they were drawn from, a page at a time."""
    variants = len(experiment.enabled)
    for start in range(0, len(outcomes), PAGE_TRIALS):
        page, groups = outcomes[start : start + PAGE_TRIALS], defaultdict(list)
        for outcome in page:
            groups[outcome[0].allocation_id].append(outcome)
        allocations = allocations_of(connection, experiment, (trial for trial, _ in page))
        for allocation_id, group in groups.items():
            allocation = np.full(variants, np.nan)  # a variant that was added later was not on offer
            allocation[: len(allocations[allocation_id])] = allocations[allocation_id]
            served = np.array([trial.variant for trial, _ in group])
            rewards = np.array([experiment.metric.outcome(tally) for _, tally in group])
            yield Block(allocation, Sums.by_variant(served, rewards, variants), group[0][0].segment)
