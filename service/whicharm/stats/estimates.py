"""Each variant's rate, interval and variance, from its own counts."""

import numpy as np
from scipy.special import ndtri

from whicharm.policies import Evidence, Floats
from whicharm.stats.sums import Sums

Z_95 = float(ndtri(0.975))


def rate_interval(successes: Floats, trials: Floats) -> tuple[Floats, Floats]:
    """Returns Wilson's 95% interval; [0, 1] where there are no trials."""
    rate = np.minimum(successes / np.where(trials > 0, trials, 1), 1.0)
    centre = successes + Z_95**2 / 2
    margin = Z_95 * np.sqrt(trials * rate * (1 - rate) + Z_95**2 / 4)
    low, high = (centre - margin) / (trials + Z_95**2), (centre + margin) / (trials + Z_95**2)
    # Rounding must not leave a rate of 0 or 1 outside its own interval.
    return np.clip(low, 0, rate), np.clip(high, rate, 1)


def shrunk_rates(successes: Floats, trials: Floats) -> Floats:
    """Returns the rates shrunk towards the pooled rate, so that a few lucky trials make no leader."""
    pooled = successes.sum(-1, keepdims=True) / np.maximum(trials.sum(-1, keepdims=True), 1e-9)
    weight = 3 / np.maximum(np.minimum(pooled, 1 - pooled), 1e-3)
    rates: Floats = (successes + weight * pooled) / (trials + weight)
    return rates


def dispersion(sums: Sums) -> Floats:
    """Returns the rewards' variance as a share of the most that their mean allows: 1 for 0-or-1 rewards."""
    trials, successes, squares = sums
    explained = successes**2 / np.maximum(trials, 1e-9)
    most = successes - explained
    share = np.divide(squares - explained, most, out=np.ones(np.shape(most)), where=most > 1e-12)
    return np.clip(share, 1e-6, 1)


def over_segments(by_segment: Evidence, sizes: Floats) -> Evidence:
    """Returns each variant's evidence over all segments, each segment counted by its size in real trials.

    A policy gives each variant its own mix of segments, so a plain sum would favour one that is served
    mostly to the keenest visitors. The trials returned are Kish's effective number.
    """
    used = sizes > 0
    successes, trials = by_segment.successes[used], by_segment.trials[used]
    if len(trials) < 2:
        return Evidence(successes.sum(0), trials.sum(0), by_segment.priors)
    # Where a variant was never served, as when it is not eligible there, it neither gains nor loses.
    average = successes.sum(-1, keepdims=True) / trials.sum(-1, keepdims=True)
    per_trial = np.divide(1, trials, out=np.zeros(trials.shape), where=trials > 0)
    rates, shares = np.where(trials > 0, successes * per_trial, average), sizes[used, None] / sizes.sum()
    effective = np.minimum(1 / np.maximum((shares**2 * per_trial).sum(0), 1e-300), trials.sum(0))
    return Evidence(effective * (shares * rates).sum(0), effective, by_segment.priors)
