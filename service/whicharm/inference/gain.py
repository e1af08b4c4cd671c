"""Estimates what the policy earned over an even split, by a doubly robust sum over the trials."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from whicharm.policies import Bools, Floats
from whicharm.stats.frame import Block, Forecast, Frame

Z_95 = float(ndtri(0.975))
# With fewer rewards than this, the sum is far from normal.
MIN_REWARDS = 20


class GainEstimate(NamedTuple):
    estimate: float
    variance: float


class GainSums:
    """Running sums of the total gain, in rescaled rewards. `shape` is () or that of the simulated runs."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.trials = np.zeros(shape)
        self.estimate = np.zeros(shape)
        self.observed_variance = np.zeros(shape)
        self.expected_variance = np.zeros(shape)
        self.lowest_probability = np.ones(shape)

    @property
    def variance(self) -> Floats:
        """The larger of the observed and expected variance: the observed is too low for rare variants."""
        return np.asarray(np.maximum(self.observed_variance, self.expected_variance))

    def add(self, trials: Block | Frame, forecast: Forecast) -> None:
        block = trials.as_block() if isinstance(trials, Frame) else trials
        offered, rates = ~np.isnan(block.allocation), forecast.rates
        allocation, even = np.where(offered, block.allocation, 0), offered / offered.sum(-1, keepdims=True)
        weight = 1 - np.divide(even, allocation, out=np.ones(even.shape), where=allocation > 0)
        first, second = block.sums.residuals(rates)
        count, expected = block.sums.trials.sum(-1), (allocation * rates).sum(-1, keepdims=True)
        estimate = (weight * first).sum(-1) + count * (expected[..., 0] - (even * rates).sum(-1))
        draw_variance = count * (allocation * (rates - expected) ** 2).sum(-1)
        noise = forecast.dispersion * rates * (1 - rates)
        lowest = np.where(count > 0, np.where(offered, allocation, 1).min(-1), 1)

        rows = tuple(range(count.ndim - self.estimate.ndim))  # a frame's axis of single trials, if any
        self.trials += count.sum(rows)
        self.estimate += estimate.sum(rows)
        self.observed_variance += (draw_variance + (weight**2 * second).sum(-1)).sum(rows)
        self.expected_variance += (draw_variance + count * (allocation * weight**2 * noise).sum(-1)).sum(rows)
        np.minimum(self.lowest_probability, lowest.min(rows), out=self.lowest_probability)

    def has_floor(self, promised: float, variants: int) -> Bools:
        """Returns whether every variant's probability was high enough for the gain's interval to hold.

        Both the lowest logged probability and the definition's floor, `promised`, must be high enough.
        Checking the log alone would give an interval only to lucky runs.
        """
        needed = np.minimum(1 / variants, 0.5 / np.sqrt(variants * np.maximum(self.trials, 1))) * 0.999
        enough: Bools = np.minimum(self.lowest_probability, promised) >= needed
        return enough


def margin(variance: Floats | float) -> Floats:
    return np.asarray(Z_95 * np.sqrt(variance))
