"""Index policies: UCB1 (Auer, Cesa-Bianchi, Fischer 2002), UCB(δ) and KL-UCB (Garivier, Cappé 2011).

A variant's index, or upper confidence bound, is the largest q with trials · divergence(mean, q) ≤ budget.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated

import numpy as np
from msgspec import Meta
from scipy.special import xlog1py

from whicharm.policies.kind import Evidence, Floats, Kind

Divergence = Callable[[Floats, Floats], Floats]
Index = Callable[[Floats, Floats], Floats]

MAX_HORIZON = 10**15
# Enough to narrow a bracket to the precision of a float.
BISECTIONS = 56


def _indices(index: Index, evidence: Evidence, **confidence: float | None) -> Floats:
    """Returns each variant's upper confidence bound, `index(mean, budget / trials)`, or infinity if untried.

    `confidence` is the policy's `delta` and `horizon`, if it takes them. They set the budget.
    """
    tried, budget = evidence.trials > 0, _budget(evidence.trials.sum(-1, keepdims=True), **confidence)
    return np.where(tried, index(_means(evidence), budget / np.where(tried, evidence.trials, 1)), np.inf)


def _weights(
    divergence: Divergence, evidence: Evidence, decisions: int, **confidence: float | None
) -> Floats:
    """Returns each variant's number of the `decisions`, if the top index always wins and no mean changes.

    Each untried variant gets one first, even if that exceeds `decisions`. `confidence` is as in `_indices`.
    """
    shape = evidence.trials.shape
    means = _means(evidence).reshape(-1, shape[-1])
    trials = evidence.trials.reshape(means.shape)
    untried = trials == 0
    left = np.maximum(decisions - untried.sum(-1, keepdims=True, dtype=float), 0)
    # The final counts depend only on the budget at the last decision.
    budget = _budget(trials.sum(-1, keepdims=True) + decisions - 1, **confidence)
    shared: Floats = untried + _fill(divergence, means, trials + untried, budget, left)
    return shared.reshape(shape)


def _fill(divergence: Divergence, means: Floats, trials: Floats, budget: Floats, decisions: Floats) -> Floats:
    """Water-filling: returns the extra trials that bring the highest indices down to one level.

    The level is found by bisection, so that the extra trials add up to `decisions`.
    """

    def needed(level: Floats) -> Floats:
        distance = divergence(means, np.maximum(level, means))
        total = np.divide(budget, distance, out=np.full(means.shape, np.inf), where=distance > 0)
        more: Floats = np.minimum(np.maximum(np.ceil(total - trials), 0), decisions)
        return more

    low = means.max(-1, keepdims=True)
    # Above every index, KL-UCB's too, by Pinsker's inequality.
    high = (means + np.sqrt(2 * budget / trials)).max(-1, keepdims=True) + 1e-9
    for _ in range(BISECTIONS):
        level = (low + high) / 2
        excess = needed(level).sum(-1, keepdims=True) - decisions
        low = np.where(excess >= 0, level, low)
        high = np.where(excess <= 0, level, high)
        if not excess.any():
            break
    # Trials on which the bracket's two ends still disagree are ties, and share what is left.
    certain = needed(high)
    tied = needed(low) - certain
    spare = decisions - certain.sum(-1, keepdims=True)
    filled: Floats = certain + spare * tied / np.maximum(tied.sum(-1, keepdims=True), 1)
    return filled


def _means(evidence: Evidence) -> Floats:
    return np.minimum(evidence.successes / np.where(evidence.trials > 0, evidence.trials, 1), 1.0)


def _budget(total_trials: Floats, delta: float | None = None, horizon: float | None = None) -> Floats:
    if delta is not None:
        return np.full(total_trials.shape, -math.log(delta))
    if horizon is not None:
        return np.full(total_trials.shape, 2 * math.log(horizon))
    return np.log(np.maximum(total_trials, 1.0))


def _quadratic(mean: Floats, level: Floats) -> Floats:
    return (level - mean) ** 2 / 2


def _quadratic_index(means: Floats, radius: Floats) -> Floats:
    index: Floats = means + np.sqrt(2 * radius)
    return index


def _kl(mean: Floats, level: Floats) -> Floats:
    """Returns the Bernoulli KL divergence for level ≥ mean, without cancellation when the two are close."""
    gap = level - mean
    with np.errstate(divide="ignore", invalid="ignore"):
        inside = xlog1py(1 - mean, gap / (1 - level)) - mean * np.log1p(gap / np.maximum(mean, 1e-300))
    return np.where((level >= 1) & (gap > 0), np.inf, np.where(gap > 0, inside, 0.0))


def _kl_index(means: Floats, radius: Floats) -> Floats:
    low, high = means, np.minimum(means + np.sqrt(radius / 2), 1.0)
    for _ in range(BISECTIONS):
        level = (low + high) / 2
        within = _kl(means, level) <= radius
        low, high = np.where(within, level, low), np.where(within, high, level)
    return low


def _check_confidence(delta: float | None, horizon: int | None) -> None:
    if (delta is None) == (horizon is None):
        example = '{"name": "ucb", "horizon": 100000}'
        raise ValueError(f"ucb needs exactly one of delta and horizon, such as {example}")
    if delta is not None and not 0 < delta < 1:
        raise ValueError("delta must be above 0 and below 1")
    if horizon is not None and not 2 <= horizon <= MAX_HORIZON:
        raise ValueError(f"horizon must be from 2 to {MAX_HORIZON:,} trials")


def _ucb1_bound(gaps: Floats, steps: Floats) -> Floats:
    trials: Floats = np.ceil(8 * np.log(steps) / gaps**2) + math.pi**2 / 3
    return trials


def _ucb_bound(gaps: Floats, steps: Floats, delta: float | None, horizon: int | None) -> Floats:
    """Bounds the expected trials, in `steps` decisions, of variants that trail the best rate by `gaps`.

    δ is `delta`, or else 1/`horizon`². See Lattimore and Szepesvári, Theorem 7.1, here extended to any δ.
    """
    delta = delta or float(horizon or 1) ** -2
    trials: Floats = -8 * math.log(delta) / gaps**2 + 2 + np.maximum(steps**2 * delta, 1)
    return trials


# None uses variance matching, since their guarantees rest on the rewards' range alone.
UCB1 = Kind(
    "ucb1", partial(_weights, _quadratic), index=partial(_indices, _quadratic_index), regret_bound=_ucb1_bound
)
KL_UCB = Kind("kl_ucb", partial(_weights, _kl), index=partial(_indices, _kl_index))
UCB = Kind(
    "ucb",
    UCB1.weights,
    parameters={
        "delta": Annotated[
            Annotated[float, Meta(gt=0, lt=1)] | None,
            Meta(description="For `ucb`, which needs this or `horizon`."),
        ],
        "horizon": Annotated[
            Annotated[int, Meta(ge=2, le=MAX_HORIZON)] | None,
            Meta(description="For `ucb`: the trials expected, for δ = 1/horizon²."),
        ],
    },
    check=_check_confidence,
    index=UCB1.index,
    regret_bound=_ucb_bound,
)
