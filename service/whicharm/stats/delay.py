"""How much a trial counts at each age, since its rewards take time to arrive and old evidence may decay."""

import numpy as np
from numpy.typing import NDArray

from whicharm.policies import Floats

# Delays run from milliseconds to months, so each bucket is half as wide again as the last.
EDGES_MS = np.concatenate([[0], 10 * 1.5 ** np.arange(54)])
BUCKETS = len(EDGES_MS) - 1
_WIDTHS_MS = np.diff(EDGES_MS)


def arrivals(rewards: Floats, trials: Floats, lived: Floats, prior: float) -> Floats:
    """Estimates each delay bucket's share of the rewards, allowing for right-censoring of young trials.

    `rewards` is a histogram of delays (..., buckets), `trials` is (..., cohorts), and `lived` is
    `passed(cohort ages)`. A bucket's rate is its rewards divided by the trials old enough to have reached it,
    smoothed by pseudo-trials and `prior` pseudo-rewards in all. The shares up to the oldest age sum to 1.
    """
    pseudo_trials = (trials.sum(-1, keepdims=True) + 1) / (rewards.sum(-1, keepdims=True) + 1)
    rates = (rewards + prior / BUCKETS) / (trials @ lived + pseudo_trials)
    shares: Floats = rates / np.maximum(rates @ lived.max(0, initial=0), 1e-300)[..., None]
    return shares


def bucket_of(delays_ms: Floats) -> NDArray[np.intp]:
    return np.clip(np.searchsorted(EDGES_MS, delays_ms, "right") - 1, 0, BUCKETS - 1)


def passed(ages_ms: Floats) -> Floats:
    """Returns (..., buckets): the fraction of each delay bucket that an age has passed. Bucket 0 gets 1."""
    shares: Floats = np.clip((ages_ms[..., None] - EDGES_MS[:-1]) / _WIDTHS_MS, 0, 1)
    shares[..., 0] = 1
    return shares


def due_shares(shares: Floats, ages_ms: Floats) -> Floats:
    """Returns the share of rewards that should have arrived by each age. `shares` comes from `arrivals`."""
    return np.asarray(np.minimum(np.interp(ages_ms, EDGES_MS[1:], np.cumsum(shares)), 1))


def decay(ages_ms: Floats, half_life_ms: float | None) -> Floats:
    """Returns the weight that evidence of each age keeps under a half-life, or 1 if there is none."""
    return np.ones(np.shape(ages_ms)) if half_life_ms is None else np.exp2(-ages_ms / half_life_ms)
