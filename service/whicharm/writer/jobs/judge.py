"""The job `judge`: closes the trials whose window has passed, and feeds them to the sequential test."""

from whicharm.history import experiments, progress, sequential_tests
from whicharm.history.database import Connection
from whicharm.history.progress import Progress
from whicharm.history.totals import Increments
from whicharm.history.trials import all_outcomes, end_of, first_time
from whicharm.model.experiment import Experiment
from whicharm.reports.evidence import feed
from whicharm.reports.gain import estimate_gain
from whicharm.stats.shifts import shifts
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
    """Judges each checkpoint that the matured trials have reached, and says whether there was one."""
    checkpoint, start = sequential_tests.read_checkpoint(connection, experiment)
    through_ms = state.matured_through_ms
    if state.matured < checkpoint:
        return False
    if experiment.definition.state == "archived":
        # Rewards are ignored once it is archived, so later windows were cut short.
        through_ms = min(through_ms, experiment.state_since_ms - experiment.metric.window_ms)
    test = sequential_tests.read(connection, experiment)
    if (after := feed(connection, experiment, test, start, state.matured, through_ms)) == start:
        return False
    sequential_tests.write(connection, experiment, test, after, shifts(test).sure)
    sequential_tests.write_gain(connection, experiment, estimate_gain(experiment, test))
    return True
