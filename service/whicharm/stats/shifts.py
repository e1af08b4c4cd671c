"""How far a variant's own rate misleads, because it was served at other times or to other visitors."""

from typing import NamedTuple

import numpy as np

from whicharm.policies import Bools, Floats
from whicharm.stats.sequential_test import SequentialTest

# Lower ends a lock on the wrong variant sooner, and costs more where nothing was wrong.
_SURE_DEVIATIONS = 2.5
# Variants met like visitors if the rates of all trials that offered each agree to within this share.
_ALIKE = 0.05
# With less overlap than this share of a variant's trials, a shift that is not sure is mostly noise.
_THIN_OVERLAP = 0.02


class Shift(NamedTuple):
    """A correction of each variant's counts. Each array is (..., segments, K)."""

    rate: Floats  # what to add to its rate
    unmatched: Floats  # the share of its trials that were not made side by side with the busiest variant's

    @property
    def moves_any(self) -> bool:
        return bool(self.rate.any() or self.unmatched.any())


class Shifts(NamedTuple):
    """What would make each rate differ from its segment's busiest variant's as it did side by side.

    A shift is sure where variants were on offer to unlike visitors, and chance cannot explain it. Acting on
    the others, which drift leaves, costs more in noise than it gains.
    """

    sure: Shift
    unsure_successes: Floats  # (..., segments, K)


def shifts(test: SequentialTest) -> Shifts:
    trials, successes, _ = test.served
    busiest = trials.argmax(-1)[..., None]
    score, variance, overlap = test.pairs.against(busiest)
    rates = successes / np.maximum(trials, 1)
    shift = np.take_along_axis(rates, busiest, -1) + score / np.maximum(overlap, 1) - rates
    # One more reward, since a variance from none at all is 0.
    sure = _visitors_differ(test) & (
        np.abs(shift) * overlap > _SURE_DEVIATIONS * np.sqrt(variance + test.dispersion**2)
    )
    unsure = ~sure & (overlap > np.maximum(_THIN_OVERLAP * trials, 1))
    unmatched = np.maximum(1 - overlap / np.maximum(trials, 1), 0)
    *found, unsure_successes = np.moveaxis(
        np.array([shift * sure, unmatched * sure, shift * unsure * trials]), 1, -2
    )
    return Shifts(Shift(*found), unsure_successes)


def shifted(successes: Floats, trials: Floats, shift: Shift | None) -> tuple[Floats, Floats]:
    """Returns the corrected successes and trials. A shifted variant keeps only its side-by-side trials."""
    if shift is None:
        return successes, trials
    kept = 1 - shift.unmatched
    return kept * np.clip(successes + shift.rate * trials, 0, trials), kept * trials


def _visitors_differ(test: SequentialTest) -> Bools:
    """For each segment. Then even two variants that are always offered together get their own mixes."""
    offers, successes = test.offered_trials, test.offered_successes
    rates = successes / np.maximum(offers, 1)
    low, high = rates.min(-1, keepdims=True, where=offers > 0, initial=1), rates.max(-1, keepdims=True)
    return np.asarray(high - low > _ALIKE * np.minimum(low, 1 - high))
