"""What another policy would have earned a decision: IPS, self-normalised and doubly robust estimates."""

import math

from msgspec import Struct

from whicharm.analysis.log import Log
from whicharm.analysis.targets import Target
from whicharm.analysis.weighting import DOUBLY_ROBUST, REWARD, WEIGHT, WEIGHTED_REWARD, Sums, weigh

Interval = tuple[float, float]

MIN_EFFECTIVE_SAMPLE_SIZE = 100
MAX_STARVED_SHARE = 0.01
# Weights average 1 where the log covers the target. They may miss by this much, or by this many errors.
WEIGHT_SLACK = 0.05
WEIGHT_ERRORS = 4
_Z = 1.959964


class Estimate(Struct):
    """Values are mean rewards in the user's units, and intervals are at 95%."""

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


def evaluate(log: Log, name: str, target: Target) -> Estimate:
    sums = weigh(log, target)
    if not (weight_squares := float(WEIGHT @ sums.products @ WEIGHT)):
        return Estimate(name, sums.rows, reason="The log holds no trial that this policy would have made.")
    low, high = log.reward_range
    span = high - low
    weight, _ = sums.mean(WEIGHT)
    size = (weight * sums.rows) ** 2 / weight_squares
    ips, ips_error = sums.mean(low * WEIGHT + span * WEIGHTED_REWARD)
    robust, robust_error = sums.mean(span * DOUBLY_ROBUST)
    rate = min(sums.mean(WEIGHTED_REWARD)[0] / weight, 1.0)
    result = Estimate(name, sums.rows, effective_sample_size=size, mean_weight=weight)
    result.ips, result.snips, result.doubly_robust = ips, low + span * rate, low + robust
    result.reason = _too_thin(sums, size)
    if result.reason is None:
        lower, upper = _interval(sums, rate, size)
        result.estimate, result.interval = result.snips, (low + span * lower, low + span * upper)
        result.ips_interval = _normal(ips, ips_error)
        result.doubly_robust_interval = _normal(low + robust, robust_error)
    return result


def _too_thin(sums: Sums, size: float) -> str | None:
    if (starved := sums.starved / sums.rows) > MAX_STARVED_SHARE:
        return (
            f"{starved:.0%} of this policy's decisions go to variants that had probability 0 at the time. "
            "Log with a `min_share`."
        )
    if round(size, 6) < MIN_EFFECTIVE_SAMPLE_SIZE:
        return (
            f"The overlap is too thin: the effective sample size is {math.floor(size + 1e-6)}, and "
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
    return (mean - _Z * error, mean + _Z * error) if error > 0 else None


def _interval(sums: Sums, rate: float, size: float) -> Interval:
    """Wilson's, at the sample size that has this variance, so that rare rewards get a lopsided interval."""
    observed = (sums.mean(WEIGHTED_REWARD - rate * WEIGHT)[1] / sums.mean(WEIGHT)[0]) ** 2
    # The observed variance is far too low when, by luck, no heavy trial was rewarded.
    squares = float(REWARD @ sums.products @ WEIGHTED_REWARD / (sums.products[0] @ WEIGHT))
    variance = max(observed, (squares - rate**2) / size) + sums.replay_variance
    spread = rate * (1 - rate)
    pull = _Z**2 * (variance / spread if min(variance, spread) > 1e-15 else 1 / size)
    centre = (rate + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * spread + pull**2 / 4) / (1 + pull)
    # Decisions that the log could not make may have earned anything in the range.
    unseen = sums.starved / sums.rows
    return max(centre - margin, 0) * (1 - unseen), min(centre + margin + sums.replay_lag, 1) * (
        1 - unseen
    ) + unseen
