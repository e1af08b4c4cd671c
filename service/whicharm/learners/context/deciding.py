"""Tuned Thompson sampling for each visitor, from the context model's normal posterior of the log odds."""

import numpy as np
from scipy.special import expit, ndtr

from whicharm.policies import Bools, Floats, thompson

# Many variants need more optimism than the default policy's: this much for each doubling of their number.
OPTIMISM_PER_DOUBLING = 0.6
# Divides the variances. A product of pairs is softer than P(best), so it is squared as well.
NARROWING = 5
# Stands for the log odds of a variant that is not on offer.
_NEVER = -1e30


def weights(means: Floats, variances: Floats, offered: Bools, rarer: float) -> Floats:
    """Returns each variant's weight: roughly the squared chance that its optimistic estimate is highest.

    Arrays are (visitors, K), in log odds. `rarer` is the experiment's count of the rarer outcome.
    """
    count = offered.sum(1, keepdims=True)
    at_first = np.maximum(thompson.OPTIMISM, OPTIMISM_PER_DOUBLING * np.log2(count))
    hopes = np.where(offered, means, _NEVER) + thompson.optimism(rarer, count, at_first) * np.sqrt(variances)
    narrowed = variances / NARROWING
    leads = (hopes[:, :, None] - hopes[:, None]) / np.sqrt(narrowed[:, :, None] + narrowed[:, None])
    return np.asarray(ndtr(leads).prod(2) ** 2)


def floors(means: Floats, offered: Bools, trials: float, deviation: float) -> Floats:
    """Returns floors, (visitors, K), from mean log odds. A variant that is not offered gets 0.

    `trials` is the experiment's weighted count of trials, and `deviation` is one reward's standard deviation.
    """
    rates = expit(means) * offered
    gaps = rates.max(1, keepdims=True) - rates
    return offered * thompson.floor_by_gap(gaps, deviation, offered.sum(1, keepdims=True), trials)
