"""Estimates what features would have added, by replaying a context model on a log with and without them.

Both replays learn from earlier rows and are scored on later ones, so every figure is out of sample.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from whicharm.learners.config import LearnerConfig
from whicharm.learners.context.describing import Finding
from whicharm.learners.context.learner import ContextLearner
from whicharm.learners.context.learning import MAX_TRIALS, fit, next_fit
from whicharm.learners.context.observations import Contexts, Observations
from whicharm.learners.learner import AllocationRequest, Knowledge
from whicharm.model.metric import Direction
from whicharm.offline.evaluation.estimates import Interval, PolicyValue, WeightedSums, Z, summarise, terms_of
from whicharm.offline.evaluation.log import FIRST_SCALES, SIGNS, Log
from whicharm.policies import Floats, Policy
from whicharm.stats.scale import Scale
from whicharm.stats.sums import Extremes


class FeaturesValue(Struct):
    """What the features would have added per decision, in the user's units. The interval is at 95%."""

    with_features: PolicyValue
    without_features: PolicyValue
    findings: list[Finding]
    difference: float | None = None  # with features, less without
    interval: Interval | None = None
    paid: bool | None = None  # whether the whole interval is on the better side of 0
    reason: str | None = None


class _ModelReplay:
    """Refits a context model along the log, and keeps the sums that estimate what it would have earned."""

    def __init__(self, log: Log, contexts: Contexts, direction: Direction) -> None:
        self._log, self._contexts, self._direction = log, contexts, direction
        self._products, self._starved = np.zeros((5, 5)), 0.0
        self._extremes = Extremes(0.0, 0.0)
        nothing = Observations([], [], [], [], [], scale=FIRST_SCALES[direction])
        self.model = fit(nothing, len(log.names), len(contexts.texts), None)

    def score(self, rows: slice, rates: Floats) -> Floats:
        """Scores the model on these rows, then refits it. Returns each row's doubly robust estimate.

        `rates` is that estimate's baseline: each variant's predicted reward, rescaled.
        """
        log, offers = self._log, self._log.offers[rows]
        learner = ContextLearner(LearnerConfig(Policy("tuned_thompson")), Knowledge(model=self.model))
        request = AllocationRequest(log.offered[offers], contexts=self._contexts[rows])
        allocations = np.nan_to_num(learner.allocate(request).shares)
        logged = log.variants[rows], log.rescaled(rows), log.probabilities[rows]
        terms = terms_of(allocations, np.arange(len(offers)), *logged, rates)
        self._products += terms @ terms.T
        self._starved += float((allocations * log.starved[offers]).sum())
        self._learn(slice(max(rows.stop - MAX_TRIALS, 0), rows.stop))
        robust: Floats = terms[-1]
        return robust

    def estimate(self, name: str) -> PolicyValue:
        return summarise(self._log, name, WeightedSums(self._products, self._starved, 0.0, 0.0))

    def _learn(self, rows: slice) -> None:
        log, contexts = self._log, self._contexts[rows]
        excess, (lowest, highest) = (
            SIGNS[self._direction] * (log.rescaled(rows) - log.missing),
            self._extremes,
        )
        self._extremes = Extremes(min(lowest, excess.min()), max(highest, excess.max()))
        scale = Scale.seen(self._extremes, FIRST_SCALES[self._direction])
        seen = Observations(
            contexts, log.variants[rows], np.ones(len(excess)), excess, log.offers[rows], rows.start, scale
        )
        self.model = fit(seen, len(log.names), len(contexts.texts), self.model)


def evaluate_features(
    log: Log,
    features: Sequence[str],
    contexts: Contexts,
    direction: Direction = "higher",
    advance: Callable[[float], object] = lambda rows: None,
) -> FeaturesValue:
    """Replays the log with the features and without, and returns the paired difference in reward."""
    no_contexts = Contexts(contexts.codes[:0], contexts.numbers[:0], [])
    aware, blind = _ModelReplay(log, contexts, direction), _ModelReplay(log, no_contexts, direction)
    total = squares = 0.0
    done = 0
    while done < len(log):
        rows = slice(done, min(next_fit(done), len(log)))
        # The reward model is from earlier rows alone, which keeps the difference unbiased.
        rates = log.missing + SIGNS[direction] * blind.model.rates
        differences = aware.score(rows, rates) - blind.score(rows, rates)
        total, squares = total + float(differences.sum()), squares + float(differences @ differences)
        advance(rows.stop - done)
        done = rows.stop
    result = FeaturesValue(
        aware.estimate("with features"),
        blind.estimate("without features"),
        aware.model.findings(features, log.names),
    )
    result.reason = result.with_features.reason or result.without_features.reason
    if result.reason is None:
        span = float(log.scale.span)
        result.difference = span * total / done
        margin = Z * span * math.sqrt(max(squares - total**2 / done, 0)) / done
        result.interval = result.difference - margin, result.difference + margin
        result.paid = result.interval[0] > 0 if direction == "higher" else result.interval[1] < 0
    return result
