"""Brings a metric's sequential test up to date: adds the trials that have reached each of its ages."""

import math
from collections.abc import Sequence

from whicharm.history import jobs, sequential_tests, totals, trials
from whicharm.history.frames import FrameReader, Span
from whicharm.history.jobs import LONGEST_PAUSE_MS
from whicharm.history.progress import Progress
from whicharm.history.sequential_tests import Standing, Stragglers
from whicharm.history.trials import end_of
from whicharm.inference.pairwise import PairwiseSums
from whicharm.inference.sequential_test import SequentialTest
from whicharm.learners.config import LearnerConfig
from whicharm.learners.registry import LEARNERS
from whicharm.model.experiment import Experiment
from whicharm.model.metric import IN_FLIGHT_MS, Metric
from whicharm.writer.jobs import Turn
from whicharm.writer.predicting import Predicting

# For each age. It keeps a transaction short, and whatever is left stays due.
_TRIALS_AT_ONCE = 10_000
# With features SQL cannot sum the trials, since each has its own probabilities.
_SINGLE_TRIALS_AT_ONCE = 1000
_SOONEST_MS = 1000
# The pause is this share of the experiment's age or window, in which little can change.
_PAUSE_SHARE = 0.02
# It also grows with the sums to be stored, so that no experiment takes much of the writer's time.
_CELLS_A_MS = 50


class Comparer:
    """One turn's work on an experiment's sequential tests. The caller stores `state`."""

    def __init__(self, turn: Turn, experiment: Experiment, state: Progress) -> None:
        self._connection, self._experiment, self._state = turn.connection, experiment, state
        self._now_ms = turn.now_ms
        self._first_ms = trials.start_time(turn.connection, experiment) or turn.now_ms
        self._last_ms = trials.last_time(turn.connection, experiment)
        # Rewards are ignored once it is archived, so no trial grows older.
        self._stops_ms = experiment.state_since_ms if experiment.definition.state == "archived" else math.inf
        self._until_ms = int(min(min(turn.complete_at_ms, turn.now_ms) - IN_FLIGHT_MS, self._stops_ms))
        self._at_once = _SINGLE_TRIALS_AT_ONCE if experiment.definition.features else _TRIALS_AT_ONCE
        self._is_adjusted = sequential_tests.is_adjusted(experiment)
        self.is_behind = False  # whether some test has more to take in at once
        if state.compared_at_ms > turn.now_ms + 2 * LONGEST_PAUSE_MS:
            self._forget_the_future()

    def update(self, metric: Metric) -> SequentialTest | None:
        """Adds what is new to the metric's test, and judges it. Returns None if nothing was new."""
        connection, experiment = self._connection, self._experiment
        standing = sequential_tests.read_standing(connection, experiment, metric)
        reader = FrameReader(connection, experiment, metric, self._is_adjusted)
        before_ms, at_ms = standing.compared_at_ms, self._next_time_ms(metric, standing)
        spans = self._spans(metric, before_ms, at_ms)
        waiting = sequential_tests.read_stragglers(connection, experiment, metric)
        if self._is_adjusted and (spans or waiting.trials):
            predicting = Predicting(connection, experiment, metric, self._now_ms)
            predicting.add_stragglers(waiting.trials)
            predicting.advance(before_ms, at_ms)
        self._take_stragglers(reader, metric, waiting, before_ms)
        for span in spans:
            reader.read(span)
        self._state.compared_at_ms = max(self._state.compared_at_ms, at_ms)
        if not reader:
            if before_ms:
                sequential_tests.write_time(connection, experiment, metric, at_ms)
            return None
        extremes = totals.read(connection, experiment, metric).extremes
        test = sequential_tests.read(connection, experiment, metric, extremes, standing)
        judged_before = test.judged_trials
        self._add(reader, metric, test.pairs)
        test.judge()
        planned = None if self._state.has_pruned(metric) else metric.planned_trials  # pruning waits for it
        if planned and judged_before < planned <= test.judged_trials:
            self._take_planned_look(metric, test, planned)
        sequential_tests.write(connection, experiment, metric, test, at_ms)
        return test

    def next_due_ms(self, metrics: Sequence[Metric], longest_pause_ms: int) -> int | None:
        """Returns when to update these metrics' tests again, or None if that waits for new trials."""
        open_metrics = [each for each in metrics if self._last_ms + each.final_age_ms > self._until_ms]
        if not open_metrics or self._until_ms == self._stops_ms:
            return None
        shortest_ms = min(self._now_ms - self._first_ms, *(each.final_age_ms for each in open_metrics))
        pause_ms = min(max(_PAUSE_SHARE * shortest_ms, _SOONEST_MS), longest_pause_ms)
        last_matures_ms = self._last_ms + min(each.maturing_ms for each in open_metrics)
        ages = sum(len(sequential_tests.ages_of(self._experiment, each)) for each in open_metrics)
        cells = ages * (1 + len(self._experiment.segments)) * len(self._experiment.roster) ** 2
        rested_ms = self._now_ms + min(cells // _CELLS_A_MS, LONGEST_PAUSE_MS)
        return int(max(min(self._now_ms + pause_ms, last_matures_ms), rested_ms))

    def _forget_the_future(self) -> None:
        """Restarts each test that a clock which ran ahead took past now: young trials passed for old ones."""
        connection, experiment = self._connection, self._experiment
        for metric in experiment.metrics:
            standing = sequential_tests.read_standing(connection, experiment, metric)
            if standing.compared_at_ms > self._now_ms:
                if self._state.has_pruned(metric):
                    self._step_back(metric, standing)
                else:
                    sequential_tests.clear(connection, experiment, metric)
                jobs.request(connection, experiment, "guard" if metric.is_guardrail else "compare")
        self._state.compared_at_ms = self._now_ms

    def _step_back(self, metric: Metric, standing: Standing) -> None:
        """Takes out of a test what it has added past the present, since it cannot start over."""
        connection, experiment = self._connection, self._experiment
        extremes = totals.read(connection, experiment, metric).extremes
        test = sequential_tests.read(connection, experiment, metric, extremes, standing)
        stragglers = FrameReader(connection, experiment, metric, self._is_adjusted)
        waiting = sequential_tests.read_stragglers(connection, experiment, metric)
        self._take_stragglers(stragglers, metric, waiting, standing.compared_at_ms)
        self._add(stragglers, metric, test.pairs)
        early = sequential_tests.empty_sums(experiment, metric, test.pairs.ages, self._is_adjusted)
        for span in self._spans(metric, self._until_ms, standing.compared_at_ms):
            reader = FrameReader(connection, experiment, metric, self._is_adjusted)
            reader.read(span)
            self._add(reader, metric, early)
        test.pairs.subtract(early)
        look = sequential_tests.read_look(connection, experiment) if metric.planned_trials else None
        test.judge_anew(look)
        sequential_tests.write(connection, experiment, metric, test, self._until_ms)

    def _take_stragglers(
        self, reader: FrameReader, metric: Metric, waiting: Stragglers, before_ms: int
    ) -> None:
        """Reads what the stragglers add to a test that stands at that time, and strikes them off."""
        if any(waiting):
            for span in self._spans(metric, 0, before_ms):
                reader.read_stragglers(span, waiting)
            sequential_tests.clear_stragglers(self._connection, self._experiment, metric)

    def _spans(self, metric: Metric, before_ms: int, at_ms: int) -> list[Span]:
        """Returns the trials that reach each age between the two times, if there can be any."""
        ages_ms, spans = sequential_tests.ages_of(self._experiment, metric), []
        for number, age_ms in enumerate(ages_ms):
            after_ms = max(before_ms - age_ms, metric.since_ms - 1, self._first_ms - 1)
            if after_ms < (through_ms := min(at_ms - age_ms, self._last_ms)):
                span = Span(end_of(after_ms), end_of(through_ms), older_ms=age_ms, age=number)
                spans.append(span._replace(younger_ms=ages_ms[number - 1]) if number else span)
                if 0 < number == len(ages_ms) - 1:
                    spans.append(span._replace(age=len(ages_ms)))  # the final trials' whole outcomes
        return spans

    def _next_time_ms(self, metric: Metric, standing: Standing) -> int:
        """Returns the time to bring the test up to: the present, unless that is too much work at once."""
        at_ms = self._until_ms
        for span in self._spans(metric, standing.compared_at_ms, at_ms):
            if self._state.trials - standing.trials[span.age].sum() > self._at_once:
                last = trials.nth_position(
                    self._connection, self._experiment, span.after, span.through[0], self._at_once
                )
                at_ms = min(at_ms, last[0] + span.older_ms) if last else at_ms
        self.is_behind |= at_ms < self._until_ms
        return max(at_ms, standing.compared_at_ms)

    def _add(self, reader: FrameReader, metric: Metric, sums: PairwiseSums) -> None:
        learner, config = (
            LEARNERS[self._experiment.definition.learner],
            LearnerConfig.of(self._experiment, metric),
        )
        for frame in reader.frames():
            sums.add_frame(learner.feed(config, frame))

    def _take_planned_look(self, metric: Metric, test: SequentialTest, planned: int) -> None:
        """Tests exactly the first `planned` trials, which are all final."""
        connection, experiment = self._connection, self._experiment
        first_trials = sequential_tests.empty_sums(experiment, metric, 1, self._is_adjusted)
        after = trials.START
        for start in range(0, planned, self._at_once):
            count = min(self._at_once, planned - start)
            through = trials.nth_position(connection, experiment, after, self._last_ms, count)
            assert through
            reader = FrameReader(connection, experiment, metric, self._is_adjusted)
            reader.read(Span(after, through))
            self._add(reader, metric, first_trials)
            after = through
        beats = test.take_planned_look(first_trials, sequential_tests.read_look(connection, experiment))
        sequential_tests.write_look(connection, experiment, beats)
