"""What the policy earned over an even split: a doubly robust sum, unbiased whatever the estimates are."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from whicharm.policies import Bools, Floats
from whicharm.stats.sums import Block, Individuals

Z_95 = float(ndtri(0.975))
# With fewer rewards than this, the sum is far from normal.
MIN_REWARDS = 20


class GainEstimate(NamedTuple):
    estimate: float
    variance: float


class GainSums:
    """Running sums for the gain, in rescaled rewards. Each array has the shape of the simulated runs."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.estimate = np.zeros(shape)
        self.observed_variance = np.zeros(shape)
        self.expected_variance = np.zeros(shape)
        self.lowest_probability = np.ones(shape)

    @property
    def variance(self) -> Floats:
        """The larger of observed and expected: a rarely served variant makes the observed one too small."""
        return np.asarray(np.maximum(self.observed_variance, self.expected_variance))

    def add(self, block: Block, rates: Floats, dispersion: Floats) -> None:
        """Adds a block. `rates` and `dispersion` must be estimates from before it."""
        offered = ~np.isnan(block.allocation)
        allocation, even = np.where(offered, block.allocation, 0), offered / offered.sum(-1, keepdims=True)
        weight = 1 - np.divide(even, allocation, out=np.ones(even.shape), where=allocation > 0)
        first, second = block.sums.residuals(rates)
        trials, expected = block.sums.trials.sum(-1), (allocation * rates).sum(-1, keepdims=True)
        self.estimate += (weight * first).sum(-1) + trials * (expected[..., 0] - (even * rates).sum(-1))
        draw_variance = trials * (allocation * (rates - expected) ** 2).sum(-1)
        noise = dispersion * rates * (1 - rates)
        self.observed_variance += draw_variance + (weight**2 * second).sum(-1)
        self.expected_variance += draw_variance + trials * (allocation * weight**2 * noise).sum(-1)
        lowest = np.where(offered, allocation, 1).min(-1)
        np.minimum(self.lowest_probability, np.where(trials > 0, lowest, 1), out=self.lowest_probability)

    def add_individuals(self, trials: Individuals, rates: Floats, dispersion: Floats) -> None:
        each = GainSums(trials.rewards.shape)
        each.add(trials.as_block(), rates, dispersion)
        self.estimate += each.estimate.sum()
        self.observed_variance += each.observed_variance.sum()
        self.expected_variance += each.expected_variance.sum()
        np.minimum(self.lowest_probability, each.lowest_probability.min(), out=self.lowest_probability)

    def has_floor(self, promised: float, variants: int, trials: int) -> Bools:
        """Returns whether every variant's promised and actual probability sufficed for the interval to hold.

        Going by the log alone would give an interval only to the runs that were lucky.
        """
        needed = min(1 / variants, 0.5 / math.sqrt(variants * max(trials, 1))) * 0.999
        enough: Bools = np.minimum(self.lowest_probability, promised) >= needed
        return enough


def margin(variance: Floats | float) -> Floats:
    return np.asarray(Z_95 * np.sqrt(variance))
