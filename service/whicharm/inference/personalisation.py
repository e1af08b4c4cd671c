"""What a policy that reads features has earned over giving everyone the best single variant.

Each trial was drawn by a model that had not seen it, so inverse-probability sums are out of sample.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from whicharm.inference.gain import Forecast
from whicharm.policies import Floats
from whicharm.stats.sums import Sums


class Personalisation(NamedTuple):
    estimate: float
    low: float
    high: float


class PersonalisationSums:
    """For each variant, running sums of the policy's gain over serving only it, in the user's units."""

    def __init__(self, variants: int) -> None:
        # The trials in which it could be drawn, the gain, and the gain's observed and expected variance.
        self.stacked = np.zeros((4, variants))

    def add(self, allocations: Floats, sums: Sums, forecast: Forecast) -> None:
        """Adds trials, given as arrays with a row for each allocation. Any retired variants come last."""
        possible, (first, second) = allocations > 0, sums.residuals(forecast.pooled_rate)
        inverse = np.divide(1, allocations, out=np.ones(possible.shape), where=possible)
        all_first, all_second = first.sum(-1, keepdims=True), second.sum(-1, keepdims=True)
        added = (
            sums.trials.sum(-1) @ possible,
            (possible * (all_first - first * inverse)).sum(0),
            (possible * (all_second + second * inverse * (inverse - 2))).sum(0),
            (all_second * (inverse - 1)).sum(0),
        )
        self.stacked += np.array(added)[:, : self.stacked.shape[1]]

    def result(self, trials: int) -> Personalisation | None:
        """Returns the total gain over the best single variant, with its 95% interval.

        Only variants that could be drawn in all `trials` trials are candidates. None if there are none.
        """
        possible, gains, observed_variance, expected_variance = self.stacked
        if not trials or not (always := possible == trials).any():
            return None
        gains, errors = gains[always], np.sqrt(np.maximum(observed_variance, expected_variance)[always])
        # The upper end is wrong if any variant's is, and the lower end only if the best one's is.
        highs, lows = gains - ndtri(0.025 / len(gains)) * errors, gains + ndtri(0.025) * errors
        low, high = float(lows.min()), float(highs.min())
        return Personalisation(
            float(np.clip(_shrunk(gains, errors**2 + 1e-9 * (errors.max() ** 2 or 1)).min(), low, high)),
            low,
            high,
        )


def _shrunk(estimates: Floats, variances: Floats) -> Floats:
    """Shrinks estimates towards their mean, by DerSimonian and Laird's random-effects model.

    Without that, the least of several noisy estimates would be too low by luck.
    """
    weights = 1 / variances
    excess = weights @ (estimates - np.average(estimates, weights=weights)) ** 2 - (len(estimates) - 1)
    spread = excess / (weights.sum() - weights @ weights / weights.sum()) if excess > 1e-9 else 0
    centre = np.average(estimates, weights=1 / (variances + spread))
    return np.asarray(centre + spread / (spread + variances) * (estimates - centre))
