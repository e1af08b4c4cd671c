"""The job `prune`: deletes the trials that have been final for the time of retention, the oldest first.

It passes no row that a job has yet to read. So the rollups hold all that it deletes, and reports do not move.
"""

from collections.abc import Iterator

from whicharm.history import breakdowns, contexts, latest, progress, pruning, sequential_tests, trials
from whicharm.history.database import Connection
from whicharm.history.jobs import PRUNE_PAUSE_MS
from whicharm.history.progress import Progress
from whicharm.live import loading
from whicharm.model.experiment import Experiment
from whicharm.reports.metric_results import LATEST_VISITORS
from whicharm.writer.jobs import Turn
from whicharm.writer.jobs.judge import keep_pruned_ledger


def prune(turn: Turn) -> None:
    assert turn.retain_ms
    connection, experiment = turn.connection, turn.read_experiment()
    state, final_by_ms = progress.read(connection, experiment), turn.complete_at_ms - turn.retain_ms
    expired_ms = min(max(final_by_ms - each.maturing_ms, each.since_ms - 1) for each in experiment.metrics)
    has_more = False
    if (first_ms := trials.first_time(connection, experiment)) and first_ms <= expired_ms:
        limit_ms = min(expired_ms, *_read_through_ms(connection, experiment, state))
        if has_more := first_ms <= limit_ms:
            state.first_pruned_ms = state.first_pruned_ms or first_ms
            _prune_trials(turn, experiment, state, pruning.end_of_slice(connection, experiment, limit_ms))
    is_archived = experiment.definition.state == "archived"
    is_over = is_archived and first_ms is None and experiment.state_since_ms <= expired_ms
    unused_ms = min(expired_ms, first_ms - 1) if first_ms else expired_ms
    has_more |= pruning.delete_allocations(connection, experiment, contexts.END[0] if is_over else unused_ms)
    if is_archived:
        has_more |= pruning.delete_users(connection, experiment, state.pruned_through_ms)
    if not has_more:
        state.prune_at_ms = None if is_over else turn.now_ms + PRUNE_PAUSE_MS
    progress.write(connection, state)


def _prune_trials(turn: Turn, experiment: Experiment, state: Progress, through_ms: int) -> None:
    connection, is_archived = turn.connection, experiment.definition.state == "archived"
    keep_pruned_ledger(connection, experiment, through_ms)
    pruning.add_totals(connection, experiment, through_ms)
    latest.keep_outline(connection, experiment, through_ms)
    exposed = [] if is_archived else pruning.keep_users(connection, experiment, through_ms)
    pruning.delete_trials(connection, experiment, through_ms)
    state.pruned_through_ms = through_ms
    loading.forget_exposures(turn.store, experiment, exposed)


def _read_through_ms(connection: Connection, experiment: Experiment, state: Progress) -> Iterator[int]:
    """Yields, for each reader of the rows, a time up to which it needs no trial again."""
    definition = experiment.definition
    is_archived = definition.state == "archived"
    has_stopped = []  # by metric: whether its trials have aged all that an archived experiment's will
    for metric in experiment.metrics:
        standing = sequential_tests.read_standing(connection, experiment, metric)
        has_stopped.append(is_archived and standing.compared_at_ms >= experiment.state_since_ms)
        yield max(state.of(metric).matured_through_ms, metric.since_ms - 1)
        if not has_stopped[-1]:
            yield max(standing.compared_at_ms - metric.final_age_ms, metric.since_ms - 1)
        if not is_archived and standing.trials[-1].sum() < (metric.planned_trials or 0):
            yield 0  # the planned look reads from the first trial on
    if (straggler_ms := pruning.first_straggler_ms(connection, experiment)) is not None:
        yield straggler_ms - 1
    # This job is not due while `break_down` is, so the breakdowns have caught up with their own times.
    if experiment.attributes and not has_stopped[0]:
        figures = breakdowns.read_figures(connection, experiment)
        yield figures[1].through_ms[-1] if figures else 0
    if definition.features:
        yield contexts.last_fit_ms(connection, experiment) - experiment.metric.maturing_ms
        # A report's `allocation` is the mean over these visitors.
        if definition.state == "running" and (
            visitors := contexts.read_back(connection, experiment, LATEST_VISITORS)
        ):
            yield visitors[-1].decided_at_ms - 1
