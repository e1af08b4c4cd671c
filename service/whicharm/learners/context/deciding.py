"""Turns what is believed of each variant, for one visitor, into exact probabilities."""

import numpy as np
from scipy.special import expit, ndtr

from whicharm.policies import Bools, Floats
from whicharm.policies.thompson import OPTIMISM, OPTIMISM_FADE_OUTCOMES

# Many variants need more optimism than the default policy's: this much for each doubling of their number.
OPTIMISM_PER_DOUBLING = 0.6
# Divides the variances. It is above the default policy's, since a product of pairs is softer than P(best).
NARROWING = 5
# Stands for the log odds of a variant that is not on offer.
_NEVER = -1e30


def allocation(
    means: Floats,
    variances: Floats,
    offered: Bools,
    minimum: Floats | float,
    trials: float,
    rarer: float,
    deviation: float,
) -> Floats:
    """Returns probabilities (rows, K) from log odds and their variances; NaN where not offered.

    A variant's weight is a smooth stand-in for the chance that its optimistic estimate is the highest.
    `rarer` counts the rarer outcome, and `deviation` is that of one reward.
    """
    count = np.maximum(offered.sum(1, keepdims=True), 1)
    optimism = np.maximum(OPTIMISM, OPTIMISM_PER_DOUBLING * np.log2(count))
    optimism /= (1 + rarer / OPTIMISM_FADE_OUTCOMES / count) ** 0.25
    means = np.where(offered, means, _NEVER)
    hopes = means + optimism * np.sqrt(variances)
    narrowed = variances / NARROWING
    leads = (hopes[:, :, None] - hopes[:, None]) / np.sqrt(narrowed[:, :, None] + narrowed[:, None])
    weights = ndtr(leads).prod(2) ** 2
    # A close rival keeps more traffic than a clear loser, since it costs less and takes longer to tell.
    rates = expit(means)
    closeness = 0.4 * deviation / (rates.max(1, keepdims=True) - rates + 1e-12)
    floors = np.minimum(np.maximum(closeness, 0.5), 2) / np.sqrt(count * trials)
    floors = np.where(offered, np.maximum(np.minimum(floors, 1 / count), minimum), 0)
    left = np.maximum(1 - floors.sum(1, keepdims=True), 0)
    return np.where(offered, floors + weights * (left / weights.sum(1, keepdims=True)), np.nan)
