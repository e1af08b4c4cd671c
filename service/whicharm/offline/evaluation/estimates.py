"""Off-policy estimates of a mean reward: inverse propensity (IPS), self-normalised and doubly robust."""

import math
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from whicharm.offline.evaluation.log import Log
from whicharm.offline.evaluation.targets import Replay, Target
from whicharm.policies import Floats

# The reward model starts each variant at the pooled rate, with the weight of this many trials.
_MODEL_PRIOR_TRIALS = 20

# Unit vectors that pick the terms of x in `WeightedSums`.
ONE, WEIGHT, WEIGHTED_REWARD, REWARD, DOUBLY_ROBUST = np.eye(5)

Interval = tuple[float, float]

MIN_EFFECTIVE_SAMPLE_SIZE = 100
MAX_STARVED_SHARE = 0.01
# Weights average 1 where the log covers the target, to within this slack or this many standard errors.
WEIGHT_SLACK = 0.05
WEIGHT_ERRORS = 4
Z = 1.959964


@dataclass(frozen=True)
class WeightedSums:
    """Sums over the logged trials that the target policy could have served.

    A trial has the rescaled reward r, and the weight w: the target's probability over the logged one.
    """

    products: Floats  # Σ xxᵀ for x = (1, w, w·r, r, the doubly robust term)
    starved: float  # the target's decisions for variants that the log gave probability 0
    replay_variance: float  # of the mean reward, between replays
    replay_lag: float  # how much more the policy might have earned with all the trials it wanted

    @property
    def rows(self) -> int:
        return int(self.products[0, 0])

    def mean(self, terms: Floats) -> tuple[float, float]:
        """Returns the mean and standard error of `terms` · x. `terms` is a vector such as `WEIGHT`."""
        mean = float(self.products[0] @ terms) / self.rows
        variance = float(terms @ self.products @ terms) / self.rows - mean**2
        return mean, math.sqrt(max(variance, 0) / max(self.rows - 1, 1))


def terms_of(
    allocations: Floats,
    offers: NDArray[np.intp],
    variants: NDArray[np.intc],
    rewards: Floats,
    probabilities: Floats,
    model: Floats,
) -> Floats:
    """Returns each trial's vector x, as `WeightedSums.products` defines it, with shape (5, trials).

    `offers` is each trial's row in the target's `allocations`. `model` is each variant's predicted reward.
    """
    weights = allocations[offers, variants] / probabilities
    robust = (allocations @ model)[offers] + weights * (rewards - model[variants])
    served = (allocations.sum(-1) > 0)[offers]
    return np.array([served, weights, weights * rewards, served * rewards, robust])


def weigh(log: Log, target: Target) -> WeightedSums:
    """Plays the target policy over the log, epoch by epoch, and sums the weighted trials."""
    products, starved = np.zeros((5, 5)), 0.0
    successes, trials = np.zeros((2, len(log.names)))
    decisions: Floats | float = 0.0
    for epoch in log.epochs():
        replays = target.play(epoch)
        allocation = replays.mean(0)
        # From earlier epochs alone, which keeps the doubly robust estimate unbiased.
        model = _rates(successes, trials)
        terms = terms_of(allocation, epoch.offers, epoch.variants, epoch.rewards, epoch.probabilities, model)
        products += terms @ terms.T
        offers = np.bincount(epoch.offers)
        starved += float(offers @ (allocation * epoch.starved).sum(-1))
        decisions = decisions + offers @ replays
        successes += np.bincount(epoch.variants, epoch.rewards, len(trials))
        trials += np.bincount(epoch.variants, minlength=len(trials))
    rates, wanted = _rates(successes, trials), np.asarray(decisions)
    earned = wanted @ rates / len(log)
    missed = target.missed_share(wanted) if isinstance(target, Replay) else 0.0
    return WeightedSums(products, starved, float(earned.var()), missed * float(rates.max() - earned.mean()))


def _rates(successes: Floats, trials: Floats) -> Floats:
    """Returns each variant's mean reward, shrunk towards the pooled one."""
    pooled = successes.sum() / max(trials.sum(), 1)
    rates: Floats = (successes + _MODEL_PRIOR_TRIALS * pooled) / (trials + _MODEL_PRIOR_TRIALS)
    return rates


class PolicyValue(Struct):
    """What one policy would have earned per decision, in the user's units. Intervals are at 95%."""

    policy: str
    rows: int
    estimate: float | None = None
    interval: Interval | None = None
    ips: float | None = None
    ips_interval: Interval | None = None
    snips: float | None = None
    doubly_robust: float | None = None
    doubly_robust_interval: Interval | None = None
    effective_sample_size: float = 0.0
    mean_weight: float | None = None
    reason: str | None = None


def evaluate(log: Log, name: str, target: Target) -> PolicyValue:
    return summarise(log, name, weigh(log, target))


def summarise(log: Log, name: str, sums: WeightedSums) -> PolicyValue:
    if not (weight_squares := float(WEIGHT @ sums.products @ WEIGHT)):
        return PolicyValue(name, sums.rows, reason="The log holds no trial that this policy would have made.")
    low, span = float(log.scale.worst), float(log.scale.span)
    weight, _ = sums.mean(WEIGHT)
    size = (weight * sums.rows) ** 2 / weight_squares
    ips, ips_error = sums.mean(low * WEIGHT + span * WEIGHTED_REWARD)
    robust, robust_error = sums.mean(span * DOUBLY_ROBUST)
    rate = min(sums.mean(WEIGHTED_REWARD)[0] / weight, 1.0)
    result = PolicyValue(name, sums.rows, effective_sample_size=size, mean_weight=weight)
    result.ips, result.snips, result.doubly_robust = ips, low + span * rate, low + robust
    result.reason = _too_thin(sums, size)
    if result.reason is None:
        lower, upper = _interval(sums, rate, size)
        result.estimate, result.interval = result.snips, (low + span * lower, low + span * upper)
        result.ips_interval = _normal(ips, ips_error)
        result.doubly_robust_interval = _normal(low + robust, robust_error)
    return result


def whole_trials(size: float) -> int:
    """Returns an effective sample size as it is shown: rounded down, so too few never reads as enough."""
    return math.floor(size + 1e-6)


def _too_thin(sums: WeightedSums, size: float) -> str | None:
    """Returns why the log cannot support an estimate, or None. `size` is the effective sample size."""
    if (starved := sums.starved / sums.rows) > MAX_STARVED_SHARE:
        return (
            f"{starved:.0%} of this policy's decisions go to variants that had probability 0 at the time. "
            "Log with a `min_share`."
        )
    if whole_trials(size) < MIN_EFFECTIVE_SAMPLE_SIZE:
        return (
            f"The overlap is too thin: the effective sample size is {whole_trials(size)}, and "
            f"{MIN_EFFECTIVE_SAMPLE_SIZE} is needed. Log more trials, or with a higher `min_share`."
        )
    weight, error = sums.mean(WEIGHT)
    if abs(weight - 1) > max(WEIGHT_SLACK, WEIGHT_ERRORS * error):
        return (
            f"The weights average {weight:.2f}, not 1: some variants were at times never served, "
            "or the logged probabilities are wrong. An export as JSON Lines records what was on offer."
        )
    return None


def _normal(mean: float, error: float) -> Interval | None:
    return (mean - Z * error, mean + Z * error) if error > 0 else None


def _interval(sums: WeightedSums, rate: float, size: float) -> Interval:
    """Returns a 95% Wilson interval, in rescaled rewards, for the self-normalised estimate `rate`.

    Wilson's suits rare rewards. Its n is the number of Bernoulli trials whose mean has the same variance.
    """
    observed = (sums.mean(WEIGHTED_REWARD - rate * WEIGHT)[1] / sums.mean(WEIGHT)[0]) ** 2
    # The observed variance is far too low when, by luck, no trial with a large weight was rewarded.
    squares = float(REWARD @ sums.products @ WEIGHTED_REWARD / (sums.products[0] @ WEIGHT))
    variance = max(observed, (squares - rate**2) / size) + sums.replay_variance
    spread = rate * (1 - rate)
    pull = Z**2 * (variance / spread if min(variance, spread) > 1e-15 else 1 / size)
    centre = (rate + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * spread + pull**2 / 4) / (1 + pull)
    # Decisions that the log could not make may have earned anything between the extremes.
    unseen = sums.starved / sums.rows
    lower, upper = max(centre - margin, 0), min(centre + margin + sums.replay_lag, 1)
    return lower * (1 - unseen), upper * (1 - unseen) + unseen
