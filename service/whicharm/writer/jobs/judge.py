"""The job `judge`: marks trials as matured once they are final, and adds them to the main metric's ledger."""

import math
from functools import cache, partial

from whicharm.history import ledgers, progress, recaps, rewards, totals, trials
from whicharm.history.database import Connection
from whicharm.history.frames import FrameReader, Span
from whicharm.history.progress import Progress
from whicharm.history.totals import Increments
from whicharm.history.trials import START, end_of
from whicharm.inference.ledger import Ledger, next_checkpoint
from whicharm.learners.config import LearnerConfig
from whicharm.learners.registry import LEARNERS
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.model.trial import Position
from whicharm.reports.gain import earns_nothing_because, estimate_gain
from whicharm.writer.jobs import Turn
from whicharm.writer.notices import request_announcement

# Keeps a transaction short. Whatever is left stays due.
_TRIALS_AT_ONCE = 5000


def judge(turn: Turn) -> None:
    connection, experiment = turn.connection, turn.read_experiment()
    state, history = progress.read(connection, experiment), _History(connection, experiment)
    dues_ms = [history.mature(state, metric, turn.complete_at_ms) for metric in experiment.metrics]
    state.due_at_ms = min(filter(None, dues_ms), default=None)
    if not earns_nothing_because(experiment) and not history.keep_ledger(state, dues_ms[0] is None):
        state.schedule_judging(turn.complete_at_ms)
    progress.write(connection, state)
    recaps.outdate(connection, experiment.id)
    request_announcement(connection, experiment)  # matured trials can make a check fail


class _History:
    """Matures one experiment's trials. Its queries are cached, since metrics often share a window."""

    def __init__(self, connection: Connection, experiment: Experiment) -> None:
        self._connection = connection
        self._experiment = experiment
        self._first_time = cache(partial(trials.first_time, connection, experiment))
        self._last_time = cache(partial(trials.last_time, connection, experiment))
        self._count = cache(partial(trials.count_between, connection, experiment))

    def mature(self, state: Progress, metric: Metric, now_ms: int) -> int | None:
        """Marks a batch of trials past their window as matured. Returns when the next matures, or None."""
        own, increments = state.of(metric), Increments()
        from_ms, through_ms = max(own.matured_through_ms, metric.since_ms - 1), now_ms - metric.maturing_ms
        stop_ms = self._first_time(from_ms, _TRIALS_AT_ONCE)
        # Stop at the last stored trial, or a clock that ran ahead would mark future trials as matured.
        own.matured_through_ms = max(from_ms, self._last_time(min(stop_ms or through_ms, through_ms)))
        period = from_ms + 1, own.matured_through_ms
        if matured := self._count(*period):
            rewarded = rewards.count_rewarded(self._connection, self._experiment, metric, *period)
            for cell, count in matured.items():
                own.matured += count
                expired = count - rewarded.get(cell, 0)
                increments[self._experiment.id, metric.position, *cell].expired = expired
            increments.store(self._connection, self._experiment)
        next_ms = self._first_time(own.matured_through_ms, 0)
        return None if next_ms is None else next_ms + metric.maturing_ms

    def keep_ledger(self, state: Progress, is_last: bool) -> bool:
        """Adds matured trials to the ledger, from checkpoint to checkpoint. Returns whether it has caught up.

        It also stores the gain. If `is_last` (every trial has matured), the gain includes the trials past the
        last checkpoint.
        """
        connection, experiment = self._connection, self._experiment
        own, (ledger, start) = state.of(experiment.metric), ledgers.read(connection, experiment)
        after = start
        if state.pruned_through_ms and after < end_of(state.pruned_through_ms):
            ledger, after = ledgers.read_pruned(connection, experiment), end_of(state.pruned_through_ms)
        through_ms, enough = (
            _whole_through_ms(experiment, own.matured_through_ms),
            ledger.trials + _TRIALS_AT_ONCE,
        )
        after = _add_checkpoints(connection, experiment, ledger, after, through_ms, enough, own.matured)
        has_caught_up = ledger.trials < enough
        if after != start:
            ledgers.write(connection, experiment, ledger, after)
        if is_last and has_caught_up:
            _add(connection, experiment, ledger, Span(after, end_of(through_ms)))
        if is_last or after != start:
            extremes = totals.read(connection, experiment).extremes
            ledgers.write_gain(connection, experiment, estimate_gain(experiment, ledger, extremes))
        return has_caught_up


def keep_pruned_ledger(connection: Connection, experiment: Experiment, through_ms: int) -> None:
    """Adds the stored trials up to that time to the ledger of the pruned ones."""
    if not earns_nothing_because(experiment):
        ledger, through_ms = (
            ledgers.read_pruned(connection, experiment),
            _whole_through_ms(experiment, through_ms),
        )
        after = _add_checkpoints(connection, experiment, ledger, START, through_ms)
        _add(connection, experiment, ledger, Span(after, end_of(through_ms)))
        ledgers.write_pruned(connection, experiment, ledger)


def _whole_through_ms(experiment: Experiment, matured_through_ms: int) -> int:
    """Returns up to when matured trials had a whole window. Archiving cuts the later ones short."""
    if experiment.definition.state != "archived":
        return matured_through_ms
    return min(matured_through_ms, experiment.state_since_ms - experiment.metric.final_age_ms)


def _add_checkpoints(
    connection: Connection,
    experiment: Experiment,
    ledger: Ledger,
    after: Position,
    through_ms: int,
    enough: float = math.inf,
    matured: float = math.inf,
) -> Position:
    """Adds the trials past `after`, up to the last checkpoint by `through_ms`. Returns where it stopped.

    It also stops once the ledger has `enough` trials. `matured` spares it a query.
    """
    while (
        ledger.trials < enough and (checkpoint := next_checkpoint(ledger.trials, ledger.variants)) <= matured
    ):
        last = trials.nth_position(connection, experiment, after, through_ms, checkpoint - ledger.trials)
        if last is None:
            break
        _add(connection, experiment, ledger, Span(after, last))
        ledger.take_stock()
        after = last
    return after


def _add(connection: Connection, experiment: Experiment, ledger: Ledger, span: Span) -> None:
    learner, config = LEARNERS[experiment.definition.learner], LearnerConfig.of(experiment, experiment.metric)
    reader = FrameReader(connection, experiment, experiment.metric)
    reader.read(span)
    for frame in reader.frames(with_retired=True):
        ledger.add(learner.feed(config, frame))
