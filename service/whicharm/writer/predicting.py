"""Gives each trial a prediction of one metric, by the age at which the metric's rewards begin to come.

A prediction is made once, and outlasts recounts and erasure. Were it erased with its user's attributes, a
variant that drives users away would seem to have had different users, and the adjustment would be biased.
"""

from collections.abc import Collection

import numpy as np

from whicharm.history import predictions, tables
from whicharm.history.database import Connection
from whicharm.history.frames import Span, read_gains
from whicharm.history.predictions import Attributed, Stored
from whicharm.history.sequential_tests import ages_of
from whicharm.history.trials import end_of
from whicharm.learners.prediction import OutcomeModel, Predictor, age_to_predict, sample_size
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.model.trial import Position

# More than a test takes in at once, so that predictions that have fallen behind catch up.
_TRIALS_AT_ONCE = 15_000
_POSITION = tables.trials.c.decided_at_ms, tables.trials.c.nonce


class Predicting:
    """One turn's predictions of one metric."""

    def __init__(self, connection: Connection, experiment: Experiment, metric: Metric, now_ms: int) -> None:
        self._connection, self._experiment, self._metric = connection, experiment, metric
        self._now_ms = now_ms
        stored = predictions.read_predictor(connection, experiment, metric)
        if stored.after[0] > now_ms:  # a clock ran ahead
            stored = Stored(Predictor())
        self._predictor, self._after, self._widened_at_ms = stored

    def add_stragglers(self, positions: Collection[Position]) -> None:
        """Predicts trials that were stored late. No model has been fitted to them yet."""
        if model := self._predictor.model:
            self._store(model, predictions.read_at(self._connection, self._experiment, positions), 0)

    def advance(self, before_ms: int, at_ms: int) -> None:
        """Predicts the trials that are old enough, as the test is about to move between the two times."""
        connection, experiment, metric = self._connection, self._experiment, self._metric
        delays_ms = np.array(predictions.recent_delays_ms(connection, experiment, metric))
        end = end_of(at_ms - int(age_to_predict(delays_ms, ages_of(experiment, metric))))
        after = max(self._after, end_of(before_ms - metric.final_age_ms), end_of(metric.since_ms - 1))
        if after >= end:
            return
        predictor, enough = self._predictor, self._predictor.trials + _TRIALS_AT_ONCE
        while after < end and predictor.trials < enough:
            if not predictor.room:
                self._review(after)
            count = min(predictor.room, enough - predictor.trials)
            last = predictions.nth_context(connection, experiment, after, end, count)
            if predictor.model:
                trials = predictions.read_between(connection, experiment, after, last or end)
                self._store(predictor.model, trials, before_ms)
            predictor.trials += (
                count if last else predictions.count_between(connection, experiment, after, end)
            )
            after = last or end
        predictions.write_predictor(
            connection, experiment, metric, Stored(predictor, after, self._widened_at_ms)
        )

    def _store(self, model: OutcomeModel, trials: Attributed, compared_at_ms: int) -> None:
        predicted = zip(trials.positions, model.predict(trials.contexts).tolist(), strict=True)
        predictions.add(self._connection, self._experiment, self._metric, predicted, compared_at_ms)

    def _review(self, latest: Position) -> None:
        """Offers the predictor a sample of the trials up to `latest`."""
        connection, experiment, metric = self._connection, self._experiment, self._metric
        size, first = sample_size(len(experiment.attributes)), end_of(metric.since_ms - 1)
        if (widened := end_of(self._widened_at_ms - 1)) < latest:  # earlier trials lack an attribute
            first = max(first, widened)
        oldest_end = predictions.nth_context(connection, experiment, first, latest, size) or latest
        through = min(latest, max(oldest_end, end_of(self._now_ms - metric.final_age_ms)))
        after = max(first, predictions.start_of_latest(connection, experiment, through, size))
        rewarded, gains = read_gains(connection, experiment, metric, Span(after, through), _POSITION)

        def fit() -> OutcomeModel | None:
            outcomes = dict(zip(rewarded, zip(gains.total, gains.events, strict=True), strict=True))
            sample = predictions.read_between(connection, experiment, after, through)
            totals, events = np.reshape([outcomes.get(each, (0, 0)) for each in sample.positions], (-1, 2)).T
            return OutcomeModel.fit(sample.contexts, totals, events if metric.is_mean else None)

        self._predictor.review(len(rewarded), fit)
