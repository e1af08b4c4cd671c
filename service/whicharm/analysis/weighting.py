"""One pass over a log, weighting each trial by the target's probability over the logged one."""

import math
from dataclasses import dataclass

import numpy as np

from whicharm.analysis.log import Log
from whicharm.analysis.targets import Replay, Target
from whicharm.policies import Floats

# The reward model starts each variant at the pooled rate, with the weight of this many trials.
_MODEL_PRIOR_TRIALS = 20


@dataclass(frozen=True)
class Sums:
    """Over the trials that the target could serve, with weight w and rescaled reward r."""

    products: Floats  # Σ xxᵀ for x = (1, w, w·r, r, the doubly robust term)
    starved: float  # the target's decisions for variants that the log gave probability 0
    replay_variance: float  # of the mean reward, between replays
    replay_lag: float  # how much more the policy might have earned with all the trials it wanted

    @property
    def rows(self) -> int:
        return int(self.products[0, 0])

    def mean(self, terms: Floats) -> tuple[float, float]:
        """The mean of a linear combination of x, and its standard error."""
        mean = float(self.products[0] @ terms) / self.rows
        variance = float(terms @ self.products @ terms) / self.rows - mean**2
        return mean, math.sqrt(max(variance, 0) / max(self.rows - 1, 1))


ONE, WEIGHT, WEIGHTED_REWARD, REWARD, DOUBLY_ROBUST = np.eye(5)


def weigh(log: Log, target: Target) -> Sums:
    products, starved = np.zeros((5, 5)), 0.0
    successes, trials = np.zeros((2, len(log.names)))
    decisions: Floats | float = 0.0
    for epoch in log.epochs():
        replays = target.play(epoch)
        allocation = replays.mean(0)
        # From earlier epochs alone, which keeps the doubly robust estimate unbiased.
        model = _rates(successes, trials)
        weights = allocation[epoch.offers, epoch.variants] / epoch.probabilities
        robust = (allocation @ model)[epoch.offers] + weights * (epoch.rewards - model[epoch.variants])
        served = allocation.any(-1)[epoch.offers]
        terms = np.array([served, weights, weights * epoch.rewards, served * epoch.rewards, robust])
        products += terms @ terms.T
        offers = np.bincount(epoch.offers)
        starved += float(offers @ (allocation * epoch.starved).sum(-1))
        decisions = decisions + offers @ replays
        successes += np.bincount(epoch.variants, epoch.rewards, len(trials))
        trials += np.bincount(epoch.variants, minlength=len(trials))
    rates, wanted = _rates(successes, trials), np.asarray(decisions)
    earned = wanted @ rates / len(log)
    missed = target.missed_share(wanted) if isinstance(target, Replay) else 0.0
    return Sums(products, starved, float(earned.var()), missed * float(rates.max() - earned.mean()))


def _rates(successes: Floats, trials: Floats) -> Floats:
    pooled = successes.sum() / max(trials.sum(), 1)
    rates: Floats = (successes + _MODEL_PRIOR_TRIALS * pooled) / (trials + _MODEL_PRIOR_TRIALS)
    return rates
