"""Corrects the bias in a variant's rate from being served at other times, or to other visitors."""

from typing import NamedTuple

import numpy as np

from whicharm.policies import Bools, Floats
from whicharm.stats.sequential_test import SequentialTest

# Standard deviations that make a shift sure. Fewer escape a wrong leader sooner, but act on more noise.
_SURE_DEVIATIONS = 2.5
# Variants had similar visitors if the rates of all trials that offered each agree to within this share.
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
    """Corrections that make each rate's gap to its segment's busiest variant match their concurrent trials.

    A shift is sure if the variants were offered to different kinds of visitor and chance cannot explain it.
    The unsure ones come from drift, and applying them adds more noise than it removes bias.
    """

    sure: Shift
    unsure_successes: Floats  # (..., segments, K)


def shifts(test: SequentialTest) -> Shifts:
    trials, successes, _ = test.served
    busiest = trials.argmax(-1)[..., None]
    score, variance, overlap = test.pairs.against(busiest)
    rates = successes / np.maximum(trials, 1)
    shift = np.take_along_axis(rates, busiest, -1) + score / np.maximum(overlap, 1) - rates
    # Add one reward's worth of variance, since the estimate is 0 until there is a reward.
    threshold = _SURE_DEVIATIONS * np.sqrt(variance + test.dispersion**2)
    sure = _visitors_differ(test) & (np.abs(shift) * overlap > threshold)
    unsure = ~sure & (overlap > np.maximum(_THIN_OVERLAP * trials, 1))
    unmatched = np.maximum(1 - overlap / np.maximum(trials, 1), 0)
    stacked = np.array([shift * sure, unmatched * sure, shift * unsure * trials])
    sure_rate, sure_unmatched, unsure_successes = np.moveaxis(stacked, 1, -2)
    return Shifts(Shift(sure_rate, sure_unmatched), unsure_successes)


def shifted(successes: Floats, trials: Floats, shift: Shift | None) -> tuple[Floats, Floats]:
    """Returns the corrected successes and trials. A shifted variant keeps only its side-by-side trials."""
    if shift is None:
        return successes, trials
    kept = 1 - shift.unmatched
    return kept * np.clip(successes + shift.rate * trials, 0, trials), kept * trials


def _visitors_differ(test: SequentialTest) -> Bools:
    """Returns, for each segment, whether its variants were offered to visitors with different rates.

    If so, even two variants that are always offered together get different mixes of visitors.
    """
    offers, successes = test.offered_trials, test.offered_successes
    rates = successes / np.maximum(offers, 1)
    low, high = rates.min(-1, keepdims=True, where=offers > 0, initial=1), rates.max(-1, keepdims=True)
    return np.asarray(high - low > _ALIKE * np.minimum(low, 1 - high))
