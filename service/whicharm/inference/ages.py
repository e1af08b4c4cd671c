"""The ages at which the sequential test compares trials.

A reward counts from the first age at or after its arrival, once its trial has reached that age. So a variant
gains nothing by being quick to pay, and most rewards count long before their window closes.
"""

import numpy as np

from whicharm.policies import Floats

_YOUNGEST_MS = 4000
# Each age has sums of its own for every pair of variants in every segment.
MAX_PAIRS_BY_AGE = 20_000


def has_too_many_pairs(segments: int, variants: int) -> bool:
    return segments * variants**2 > MAX_PAIRS_BY_AGE


def ages_ms(final_age_ms: float, has_one_age: bool = False) -> Floats:
    """Returns the ages, each twice the one before, up to the final age; or only that one."""
    ages = [final_age_ms]
    while ages[0] / 2 >= _YOUNGEST_MS and not has_one_age:
        ages.insert(0, ages[0] / 2)
    return np.ceil(ages)
