"""The job `judge`: marks trials as matured when their window ends, and adds them to each metric's ledger."""

from collections.abc import Iterator
from functools import cache, lru_cache, partial

from whicharm.history import jobs, ledgers, progress, rewards, trials
from whicharm.history.database import Connection
from whicharm.history.frames import TrialPage
from whicharm.history.progress import Progress
from whicharm.history.totals import Increments
from whicharm.learners.config import LearnerConfig
from whicharm.learners.registry import LEARNERS
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.reports.gain import estimate_gain
from whicharm.stats.frame import Block, Frame
from whicharm.writer.jobs import Turn
from whicharm.writer.notices import request_announcement

# Keeps a transaction short. Whatever is left stays due.
_TRIALS_AT_ONCE = 5000
_PAGES_KEPT = 64


def judge(turn: Turn) -> None:
    connection, experiment = turn.connection, turn.read_experiment()
    state, history = progress.read(connection, experiment), _History(connection, experiment)
    dues_ms = [history.mature(state, metric, turn.complete_at_ms) for metric in experiment.metrics]
    state.due_at_ms = min(filter(None, dues_ms), default=None)
    progress.write(connection, state)
    for metric, due_ms in zip(experiment.metrics, dues_ms, strict=True):
        if not history.take_checkpoints(state, metric, is_last=due_ms is None):
            continue
        if metric.is_guardrail:
            jobs.request(connection, experiment, "guard")
        if metric.is_main and experiment.definition.goal == "decide":
            jobs.request(connection, experiment, "weigh")
        if metric.is_main or metric.is_guardrail:
            request_announcement(connection, experiment)
            if experiment.definition.auto_conclude:
                jobs.request(connection, experiment, "end")


class _History:
    """Judges one experiment's trials. Its queries are cached, since metrics often share a window."""

    def __init__(self, connection: Connection, experiment: Experiment) -> None:
        self._connection = connection
        self._experiment = experiment
        self._first_time = cache(partial(trials.first_time, connection, experiment))
        self._last_time = cache(partial(trials.last_time, connection, experiment))
        self._count = cache(partial(trials.count_between, connection, experiment))
        kept = _PAGES_KEPT if experiment.definition.metrics else 0
        self._page = lru_cache(kept)(partial(TrialPage, connection, experiment))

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
            increments.store(self._connection)
        next_ms = self._first_time(own.matured_through_ms, 0)
        return None if next_ms is None else next_ms + metric.maturing_ms

    def take_checkpoints(self, state: Progress, metric: Metric, is_last: bool) -> bool:
        """Runs the sequential test at each checkpoint that matured trials reach. Returns whether it ran.

        It also stores the main metric's gain. If `is_last` (every trial has matured), the gain includes the
        trials past the last checkpoint.
        """
        connection, experiment, own = self._connection, self._experiment, state.of(metric)
        checkpoint, start = ledgers.read_checkpoint(connection, experiment, metric)
        if state.judgeable(metric) < checkpoint and not (is_last and metric.is_main):
            return False
        through_ms = own.matured_through_ms
        if experiment.definition.state == "archived":
            # Rewards are ignored once it is archived, so later windows were cut short.
            through_ms = min(through_ms, experiment.state_since_ms - metric.window_ms)
        ledger = ledgers.read(connection, experiment, metric)
        test, after = ledger.test, start
        while (checkpoint := test.checkpoint) <= state.judgeable(metric):
            wanted = checkpoint - test.judged_trials
            if len(page := self._page(after, through_ms, wanted)) < wanted:
                break
            for part in self._fed(page, metric):
                ledger.add(part)
            if checkpoint == test.planned:
                test.judge(ledgers.read_look(connection, experiment))
                ledgers.write_look(connection, experiment, test.pairs.beats)
            else:
                test.judge()
            after = page.last
        if after != start:
            ledgers.write(connection, experiment, metric, ledger, after)
        if metric.is_main and is_last:
            rest = self._page(after, through_ms, max(own.matured - test.judged_trials, 1))
            for part in self._fed(rest, metric):
                ledger.gain.add(part, test.forecast)
        if metric.is_main and (is_last or after != start):
            ledgers.write_gain(connection, experiment, estimate_gain(experiment, ledger))
        return after != start

    def _fed(self, page: TrialPage, metric: Metric) -> Iterator[Block | Frame]:
        learner = LEARNERS[self._experiment.definition.learner]
        config = LearnerConfig.of(self._experiment, metric)
        for frame in page.frames(metric):
            yield from learner.feed(config, frame)
