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
