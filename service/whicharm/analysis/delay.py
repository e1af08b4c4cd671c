"""The delay curve: what share of a trial's rewards has arrived by each age."""

import numpy as np
from numpy.typing import NDArray

from whicharm.policies import Floats

# Delays run from milliseconds to months, so each bucket is half as wide again as the last.
EDGES_MS = np.concatenate([[0], 10 * 1.5 ** np.arange(54)])
BUCKETS = len(EDGES_MS) - 1
_WIDTHS_MS = np.diff(EDGES_MS)


def bucket_of(delays_ms: Floats) -> NDArray[np.intp]:
    return np.clip(np.searchsorted(EDGES_MS, delays_ms, "right") - 1, 0, BUCKETS - 1)


def passed(ages_ms: Floats) -> Floats:
    """How much of each bucket a trial of each age has lived through. The first counts as lived at once."""
    shares: Floats = np.clip((ages_ms[..., None] - EDGES_MS[:-1]) / _WIDTHS_MS, 0, 1)
    shares[..., 0] = 1
    return shares


def arrivals(rewards: Floats, trials: Floats, lived: Floats, prior: float) -> Floats:
    """Each bucket's share of the rewards, scaled to sum to 1 at the oldest age seen.

    `rewards` is (..., buckets), `trials` (..., cohorts) and `lived` (cohorts, buckets). Only trials old
    enough to have shown a delay are evidence about it, and few are old enough for the longest. So each bucket
    is given the trials that one reward takes, and no single lucky one bends the curve.
    """
    for_one_reward = (trials.sum(-1, keepdims=True) + 1) / (rewards.sum(-1, keepdims=True) + 1)
    rates = (rewards + prior / BUCKETS) / (trials @ lived + for_one_reward)
    shares: Floats = rates / np.maximum(rates @ lived.max(0, initial=0), 1e-300)[..., None]
    return shares
