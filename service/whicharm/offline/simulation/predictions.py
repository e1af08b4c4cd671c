"""Predicts the trials of one simulated run, as the writer would."""

from collections.abc import Sequence

import numpy as np

from whicharm.learners.context.observations import Contexts
from whicharm.learners.prediction import RECENT_REWARDS, OutcomeModel, Predictor, age_to_predict, sample_size
from whicharm.policies import Floats


class RunPredictions:
    """Times are in decisions. The caller fills in `rewards` and `delays` as it serves the trials."""

    def __init__(
        self, contexts: Contexts, rewards: Floats, delays: Floats, ages: Sequence[float], is_mean: bool
    ) -> None:
        self._contexts, self._rewards, self._delays = contexts, rewards, delays
        self._ages, self._is_mean = ages, is_mean
        self._predictor = Predictor()
        self._values, self._made_at_ages = np.zeros((2, len(contexts)))

    def of(self, start: int, end: int) -> Floats:
        """Returns what predictions these trials have at each age, (ages, trials), once they are served."""
        predictor = self._predictor
        while predictor.trials < end:
            rewarded = np.flatnonzero(self._rewards[: predictor.trials])[-RECENT_REWARDS:]
            age = age_to_predict(self._delays[rewarded], self._ages)
            self._review(predictor.trials, predictor.trials + age)
            rows = slice(predictor.trials, predictor.review_at)
            if predictor.model:
                self._values[rows] = predictor.model.predict(self._contexts[rows])
            self._made_at_ages[rows], predictor.trials = age, rows.stop
        return self._values[start:end] * np.less_equal.outer(self._made_at_ages[start:end], self._ages).T

    def _review(self, latest: int, now: float) -> None:
        size, window = sample_size(len(self._contexts.texts)), self._ages[-1]
        end = min(latest, int(max(size, now - window)))
        rows = np.arange(max(end - size, 0), end)
        totals = self._rewards[rows] * (self._delays[rows] <= np.minimum(now - rows, window))
        events = (totals != 0).astype(float) if self._is_mean else None
        self._predictor.review(
            int(np.count_nonzero(totals)), lambda: OutcomeModel.fit(self._contexts[rows], totals, events)
        )
