"""What each variant's own counts say about its rate."""

import numpy as np
from scipy.special import ndtri

from whicharm.policies import Floats
from whicharm.policies.thompson import posterior

__all__ = ["posterior", "rate_interval"]

Z_95 = float(ndtri(0.975))


def rate_interval(successes: Floats, trials: Floats) -> tuple[Floats, Floats]:
    """Wilson's 95% interval; [0, 1] where there are no trials."""
    rate = np.minimum(successes / np.where(trials > 0, trials, 1), 1.0)
    centre = successes + Z_95**2 / 2
    margin = Z_95 * np.sqrt(trials * rate * (1 - rate) + Z_95**2 / 4)
    low, high = (centre - margin) / (trials + Z_95**2), (centre + margin) / (trials + Z_95**2)
    # Rounding must not leave a rate of 0 or 1 outside its own interval.
    return np.clip(low, 0, rate), np.clip(high, rate, 1)


def shrunk_rates(successes: Floats, trials: Floats) -> Floats:
    """Drawn towards the pooled rate, so that a few lucky trials make no leader."""
    pooled = successes.sum(-1, keepdims=True) / np.maximum(trials.sum(-1, keepdims=True), 1e-9)
    weight = 3 / np.maximum(np.minimum(pooled, 1 - pooled), 1e-3)
    rates: Floats = (successes + weight * pooled) / (trials + weight)
    return rates


def dispersion(successes: Floats, squares: Floats, trials: Floats) -> Floats:
    """The rewards' variance as a share of the most that their mean allows: 1 for rewards of 0 or 1."""
    explained = successes**2 / np.maximum(trials, 1e-9)
    most = successes - explained
    share = np.divide(squares - explained, most, out=np.ones(np.shape(most)), where=most > 1e-12)
    return np.clip(share, 1e-6, 1)
