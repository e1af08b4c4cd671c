"""Estimates what the policy earned over an even split, by a doubly robust sum over the trials.

With probabilities p and forecast rates m for K variants, a trial of variant a with the outcome r adds
(1 − 1/(Kpₐ))(r − mₐ) + Σ(pᵢ − 1/K)mᵢ. That is unbiased however wrong m is.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from whicharm.policies import Bools, Floats
from whicharm.stats.sums import Sums

Z_95 = float(ndtri(0.975))
# With fewer rewards than this, the sum is far from normal.
MIN_REWARDS = 20


class GainEstimate(NamedTuple):
    estimate: float
    variance: float


class Forecast(NamedTuple):
    """The next trials' expected outcomes, which accumulators subtract as a control variate.

    It adds no bias, because it is computed only from trials up to the previous checkpoint.
    """

    pooled_rate: Floats  # (..., 1): over all variants
    rates: Floats  # (..., K): each variant's, pulled towards the pooled rate
    variances: Floats  # (..., K): of one outcome, likewise

    @classmethod
    def of(cls, served: Sums) -> Self:
        pooled = Sums(*np.sum(served, -1, keepdims=True))
        trials = np.maximum(pooled.trials, 1)
        rate = pooled.total / trials
        variance = pooled.residuals(rate)[1] / trials
        # A variant's own trials count once they would tell its rate to within about a third.
        prior_trials = np.minimum(10 * variance / np.maximum(rate**2, 1e-300), trials) + 1
        weights = served.trials + prior_trials
        rates = (served.total + prior_trials * rate) / weights
        return cls(rate, rates, (served.residuals(rates)[1] + prior_trials * variance) / weights)


class GainSums:
    """Running sums of the total gain, in the user's units. `shape` is () or that of the simulated runs."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.estimate = np.zeros(shape)
        self.observed_variance = np.zeros(shape)
        self.expected_variance = np.zeros(shape)
        self.lowest_probability = np.ones(shape)

    @property
    def variance(self) -> Floats:
        """The larger of the observed and expected variance: the observed is too low for rare variants."""
        return np.asarray(np.maximum(self.observed_variance, self.expected_variance))

    def add(self, allocations: Floats, sums: Sums, forecast: Forecast) -> None:
        offered, rates = ~np.isnan(allocations), forecast.rates
        allocation, even = np.where(offered, allocations, 0), offered / offered.sum(-1, keepdims=True)
        weight = 1 - np.divide(even, allocation, out=np.ones(even.shape), where=allocation > 0)
        first, second = sums.residuals(rates)
        count, expected = sums.trials.sum(-1), (allocation * rates).sum(-1, keepdims=True)
        estimate = (weight * first).sum(-1) + count * (expected[..., 0] - (even * rates).sum(-1))
        draw_variance = count * (allocation * (rates - expected) ** 2).sum(-1)
        noise = count * (allocation * weight**2 * forecast.variances).sum(-1)
        lowest = np.where(count > 0, np.where(offered, allocation, 1).min(-1), 1)

        rows = tuple(range(count.ndim - self.estimate.ndim))  # a frame's axis of allocations, if any
        self.estimate += estimate.sum(rows)
        self.observed_variance += (draw_variance + (weight**2 * second).sum(-1)).sum(rows)
        self.expected_variance += (draw_variance + noise).sum(rows)
        np.minimum(self.lowest_probability, lowest.min(rows), out=self.lowest_probability)

    def has_floor(self, promised: float, variants: int, trials: int) -> Bools:
        """Returns whether every variant's probability was high enough for the gain's interval to hold.

        Both the lowest logged probability and the definition's floor, `promised`, must be high enough.
        Checking the log alone would give an interval only to lucky runs.
        """
        needed = np.minimum(1 / variants, 0.5 / np.sqrt(variants * max(trials, 1))) * 0.999
        enough: Bools = np.minimum(self.lowest_probability, promised) >= needed
        return enough


def margin(variance: Floats | float) -> Floats:
    return np.asarray(Z_95 * np.sqrt(variance))
