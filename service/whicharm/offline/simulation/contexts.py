"""The world of visitors with contexts. It keeps every trial, and refits the model as the writer would."""

import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.learners.context.learner import ContextLearner
from whicharm.learners.context.learning import MAX_TRIALS, fit, next_fit
from whicharm.learners.context.model import Model
from whicharm.learners.context.observations import Observations
from whicharm.learners.learner import Allocation, AllocationRequest, Knowledge, Learner
from whicharm.offline.simulation.audiences import Audience
from whicharm.offline.simulation.predictions import RunPredictions
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.world import Served, World, sole_best
from whicharm.policies import Bools, Floats
from whicharm.stats import delay
from whicharm.stats.frame import Frame, Moments, Predicted
from whicharm.stats.sums import Extremes

# To learn how long rewards take, the trials are grouped by age into this many cohorts.
_COHORTS = 100


class ContextWorld(World):
    """One run on visitors from `audience`, ignoring `scenario.rates`. Arrays have a row per decision.

    Regret is measured against the best variant on offer for each visitor.
    """

    has_predictions = True

    def __init__(
        self, audience: Audience, scenario: Scenario, config: LearnerConfig, rng: np.random.Generator
    ) -> None:
        super().__init__(scenario, config, 1, len(audience.variants), rng)
        self.run_axes = ()  # frames have no axis of runs
        self._contexts, self._chances = audience.draw(scenario.decisions, rng)
        start = 0
        while start < scenario.decisions:
            end = scenario.steady_until(start)
            self._chances[start:end] = scenario.chances(self._chances[start:end], (start + end) / 2)
            start = end
        self._offered = rng.random(self._chances.shape) < scenario.eligible
        self._offered[~self._offered.any(1)] = True
        self._offers = self._offered @ (1 << np.arange(self.variants))
        self.means = scenario.means(self._chances)  # the true mean rewards, late ones included
        self.true_winner = sole_best(self.means.mean(0))
        self.model: Model | None = None
        self.allocations = np.empty(self.means.shape)  # NaN where a variant was not on offer
        self.served = np.zeros(scenario.decisions, np.intp)
        self.rewards, self.delays, self._regrets, self._even_split_regrets = np.zeros((4, scenario.decisions))
        self._drawn = 0  # how many rows have their variant and reward
        self._predictions = RunPredictions(
            self._contexts, self.rewards, self.delays, self.ages, self.config.is_mean
        )

    def learner(self, now: int, beaten: Bools) -> Learner:
        rows = slice(max(now - MAX_TRIALS, 0), now)
        trials, successes = self._weighted(self.rewards[rows], self.delays[rows])
        has_come = self.delays[:now] <= np.minimum(np.arange(now, 0, -1), self.window)
        come = self.rewards[:now][has_come]
        scale = self.config.scale(Extremes(come.min(initial=0), come.max(initial=0)))
        seen = Observations(
            self._contexts[rows], self.served[rows], trials, successes, self._offers[rows], rows.start, scale
        )
        self.model = fit(seen, self.variants, len(self._contexts.texts), self.model)
        return ContextLearner(self.config, Knowledge(beaten=beaten, model=self.model))

    def request(self, start: int, end: int) -> AllocationRequest:
        return AllocationRequest(self._offered[start:end], contexts=self._contexts[start:end])

    def serve(self, start: int, end: int, allocation: Allocation) -> Served:
        if start == self._drawn:
            self._draw_epoch(allocation.shares)
        rows, each = slice(start, end), np.arange(end - start)
        self.regret[:] = self._regrets[:end].sum()
        self.even_split_regret[:] = self._even_split_regrets[:end].sum()
        counted = np.where(self._offered[rows], self.means[rows] * self.in_time, np.nan)
        self.true_gain += (counted[each, self.served[rows]] - np.nanmean(counted, 1)).sum()
        ages = np.searchsorted(self.ages, self.delays[rows])
        predictions = self._predictions.of(start, end)

        def frame(age: int, counts: Bools, at: int) -> Frame:
            none = np.zeros(len(each))
            moments = Moments.between((none, none), (self.rewards[rows] * counts, none + counts))
            columns = self.served[rows], 0 * each, np.full(len(each), age)
            moments = moments._replace(trials=np.ones(len(each)))
            predicted = np.array(Predicted.of(predictions[at], moments))
            return Frame(
                *columns,
                np.array(moments),
                each,
                self.allocations[rows],
                is_personal=True,
                predicted=predicted,
            )

        by_age = [[frame(age, ages == age, age)] for age in range(len(self.ages))]
        return Served([frame(0, ages < len(self.ages), -1)], by_age)

    @property
    def extremes(self) -> Extremes:
        return Extremes(0.0, float(self.rewards.max()))

    def epoch_end(self, start: int) -> int:
        return next_fit(start)

    def late_rewards(self) -> Floats:
        is_late = (self.delays > self.window) & (np.arange(len(self.delays)) + self.delays <= self._drawn)
        return np.bincount(self.served[is_late], self.rewards[is_late], self.variants).astype(float)

    def _draw_epoch(self, shares: Floats) -> None:
        """Draws the variants and rewards of a whole epoch, so that checkpoints within it change no draw."""
        rows, each = slice(self._drawn, self._drawn + len(shares)), np.arange(len(shares))
        self._drawn = rows.stop
        self.allocations[rows] = shares
        ends = np.nan_to_num(shares).cumsum(1)
        served = (ends <= self.rng.random((len(ends), 1)) * ends[:, -1:]).sum(1)
        succeeds = self.rng.random(len(served)) < self._chances[rows][each, served]
        self.served[rows] = served
        self.rewards[rows] = succeeds * self.scenario.worth(served, self.rng)
        self.delays[rows] = self.scenario.draw_delays(served, self.variants, self.rng)
        means = np.where(self._offered[rows], self.means[rows], np.nan)
        gaps = np.nanmax(means, 1, keepdims=True) - means
        self._regrets[rows] = gaps[each, served]
        self._even_split_regrets[rows] = np.nanmean(gaps, 1)

    def _weighted(self, rewards: Floats, delays: Floats) -> tuple[Floats, Floats]:
        """Returns each trial's weight and its reward so far. Both decay; the weight also allows for delay.

        Trials come oldest first. Unlike the writer, this discounts for delay by cohort, not by trial.
        """
        ages = np.arange(len(rewards), 0, -1.0)
        decayed = delay.decay(ages, self.half_life)
        waited = np.minimum(ages, self.window)
        arrived = np.where(delays <= waited, rewards, 0)
        if not delays.any():
            return decayed, decayed * arrived
        cohorts = np.arange(len(ages)) * min(_COHORTS, len(ages)) // len(ages)
        sizes = np.bincount(cohorts).astype(float)
        lived = delay.passed(np.bincount(cohorts, waited) / sizes * self.scenario.decision_ms)
        counted = np.bincount(
            delay.bucket_of(delays[arrived > 0] * self.scenario.decision_ms), minlength=delay.BUCKETS
        )
        shares = delay.arrivals(counted.astype(float), sizes, lived, prior=1)
        return decayed * np.minimum(lived @ shares, 1)[cohorts], decayed * arrived
