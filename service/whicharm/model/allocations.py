"""An allocation as events and the history hold it.

It is a little-endian double for each variant, NaN where the variant is not on offer. With many variants, −n
stands for a run of n NaNs, so that a short `eligible` list takes little room.
"""

import numpy as np

from whicharm.policies import Floats

_MOST_VARIANTS_IN_FULL = 32


def encode(probabilities: Floats) -> bytes:
    stored = probabilities.astype("<f8")
    if len(stored) <= _MOST_VARIANTS_IN_FULL:
        return stored.tobytes()
    kept = ~np.isnan(stored)
    starts, ends = np.flatnonzero(np.diff(kept, prepend=True, append=True)).reshape(-1, 2).T
    stored[starts], kept[starts] = starts - ends, True
    return stored.compress(kept).tobytes()


def decode(data: bytes) -> Floats:
    """Returns a probability, or NaN, for each variant that the experiment had at the time."""
    stored = np.frombuffer(data, "<f8")
    is_run = stored < 0
    if not is_run.any():
        return stored
    return np.repeat(np.where(is_run, np.nan, stored), np.where(is_run, -stored, 1).astype(int))
