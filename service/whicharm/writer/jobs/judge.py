"""The job `judge`: marks trials as matured once they are final, and adds them to the main metric's ledger."""

from functools import cache, partial

from whicharm.history import ledgers, progress, recaps, rewards, totals, trials
from whicharm.history.database import Connection
from whicharm.history.frames import FrameReader, Span
from whicharm.history.progress import MetricProgress, Progress
from whicharm.history.totals import Increments
from whicharm.history.trials import end_of
from whicharm.inference.ledger import Ledger, next_checkpoint
from whicharm.learners.config import LearnerConfig
from whicharm.learners.registry import LEARNERS
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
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
    if not earns_nothing_because(experiment) and not history.keep_ledger(
        state.of(experiment.metric), dues_ms[0] is None
    ):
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

    def keep_ledger(self, own: MetricProgress, is_last: bool) -> bool:
        """Adds matured trials to the ledger, from checkpoint to checkpoint. Returns whether it has caught up.

        It also stores the gain. If `is_last` (every trial has matured), the gain includes the trials past the
        last checkpoint.
        """
        connection, experiment = self._connection, self._experiment
        ledger, start = ledgers.read(connection, experiment)
        through_ms, after, enough = own.matured_through_ms, start, ledger.trials + _TRIALS_AT_ONCE
        if experiment.definition.state == "archived":
            # Rewards are ignored once it is archived, so later windows were cut short.
            through_ms = min(through_ms, experiment.state_since_ms - experiment.metric.final_age_ms)
        while (
            ledger.trials < enough
            and (checkpoint := next_checkpoint(ledger.trials, ledger.variants)) <= own.matured
        ):
            last = trials.nth_position(connection, experiment, after, through_ms, checkpoint - ledger.trials)
            if last is None:
                break
            self._add(ledger, Span(after, last))
            ledger.take_stock()
            after = last
        has_caught_up = ledger.trials < enough
        if after != start:
            ledgers.write(connection, experiment, ledger, after)
        if is_last and has_caught_up:
            self._add(ledger, Span(after, end_of(through_ms)))
        if is_last or after != start:
            extremes = totals.read(connection, experiment).extremes
            ledgers.write_gain(connection, experiment, estimate_gain(experiment, ledger, extremes))
        return has_caught_up

    def _add(self, ledger: Ledger, span: Span) -> None:
        experiment = self._experiment
        learner, config = (
            LEARNERS[experiment.definition.learner],
            LearnerConfig.of(experiment, experiment.metric),
        )
        reader = FrameReader(self._connection, experiment, experiment.metric)
        reader.read(span)
        for frame in reader.frames(with_retired=True):
            ledger.add(learner.feed(config, frame))
