"""Sample sizes, tolerances and regret bounds, for rewards rescaled to [0, 1]."""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import xlog1py

from whicharm.policies import Floats, Policy


def hoeffding_samples(tolerance: float, delta: float) -> int:
    """Returns the samples needed for P(mean ≥ truth + tolerance) ≤ delta, and likewise below."""
    return math.ceil(-math.log(delta) / (2 * tolerance**2))


def hoeffding_tolerance(samples: int, delta: float) -> float:
    return math.sqrt(-math.log(delta) / (2 * samples))


def kl_samples(rate: float, tolerance: float, delta: float) -> int:
    """Returns the samples that keep the mean within `tolerance` of a known `rate`, by the Chernoff bound.

    `delta` bounds the chance of straying further, on each side separately.
    """
    sides = [mean for mean in (rate - tolerance, rate + tolerance) if 0 <= mean <= 1]
    divergence = min((_kl(mean, rate) for mean in sides), default=math.inf)
    # Pinsker's inequality, which rounding would otherwise break at tiny tolerances.
    return max(1, math.ceil(-math.log(delta) / max(divergence, 2 * tolerance**2)))


def kl_tolerance(rate: float, samples: int, delta: float) -> float:
    """Inverts `kl_samples`: returns the tolerance that `samples` samples achieve."""
    if rate in (0, 1):
        return 0.0
    budget = -math.log(delta) / samples

    def reach(end: float) -> float:
        if _kl(end, rate) <= budget:
            return end
        return float(brentq(lambda mean: _kl(mean, rate) - budget, rate, end, xtol=1e-15, maxiter=500))

    return max(rate - reach(0.0), reach(1.0) - rate)


def regret_bound(policy: Policy, rates: Floats, decisions: Floats) -> Floats | None:
    """Returns the policy's proved bound on expected regret after each number of `decisions`, or None.

    It assumes that the variants' true `rates` are steady, and that there is no floor.
    """
    gaps = (rates.max() - rates)[rates < rates.max()]
    steps = np.maximum(np.asarray(decisions, dtype=float), 1)[..., None]
    if policy.kind.regret_bound is None:
        return None
    bound: Floats = (gaps * policy.kind.regret_bound(gaps, steps, **policy.parameters)).sum(-1)
    return bound


def lai_robbins(rates: Floats, decisions: Floats) -> Floats:
    """Returns the Lai-Robbins rate Σ Δ ln T / KL: the regret that `thompson` and `kl_ucb` tend to."""
    best = float(rates.max())
    slope = sum((best - rate) / _kl(rate, best) for rate in rates.tolist() if rate < best)
    guide: Floats = slope * np.log(np.maximum(np.asarray(decisions, dtype=float), 1))
    return guide


def worst_case(variants: int, decisions: int) -> float:
    """Returns √(KT ln T): the order of the worst-case regret for K variants and T decisions."""
    return math.sqrt(variants * decisions * math.log(decisions))


def _kl(mean: float, rate: float) -> float:
    """Returns the Bernoulli KL divergence, without cancellation when the two are close."""
    gap = mean - rate
    if gap == 0:
        return 0.0
    if rate in (0, 1):
        return math.inf
    divergence = xlog1py(mean, max(gap / rate, -1)) + xlog1py(1 - mean, max(-gap / (1 - rate), -1))
    return max(float(divergence), 2 * gap**2)
