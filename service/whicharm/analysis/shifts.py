"""How far a variant's own rate misleads, because it was served at other times or to other visitors."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whicharm.analysis.ledger import Ledger
from whicharm.policies import Floats

# Lower ends a lock on the wrong variant sooner, and costs more where nothing was wrong.
_SURE_DEVIATIONS = 2.5
# Variants met like visitors if the rates of all trials that offered each agree to within this share.
_ALIKE = 0.05
# With less overlap than this share of a variant's trials, a shift that is not sure is mostly noise.
_THIN_OVERLAP = 0.02


class Shifts(NamedTuple):
    """What makes each rate differ from its segment's busiest as it did side by side.

    A shift is sure where variants were on offer to unlike visitors, and chance cannot explain it. Acting on
    the others, which drift leaves, costs more in noise than it gains.
    """

    # (2, ..., segments, K): what to add to the rate, and the share of the trials that says nothing of it
    sure: Floats
    unsure_successes: Floats  # (..., segments, K)


def shifts(ledger: Ledger) -> Shifts:
    trials, successes, _ = ledger.served
    busiest = trials.argmax(-1)[..., None]
    score, variance, overlap = ledger.pairs.against(busiest)
    rates = successes / np.maximum(trials, 1)
    shift = np.take_along_axis(rates, busiest, -1) + score / np.maximum(overlap, 1) - rates
    # One more reward, since a variance from none at all is 0.
    sure = _visitors_differ(ledger) & (
        np.abs(shift) * overlap > _SURE_DEVIATIONS * np.sqrt(variance + ledger.dispersion**2)
    )
    unsure = ~sure & (overlap > np.maximum(_THIN_OVERLAP * trials, 1))
    unmatched = np.maximum(1 - overlap / np.maximum(trials, 1), 0)
    found = np.moveaxis(np.array([shift * sure, unmatched * sure, shift * unsure * trials]), 1, -2)
    return Shifts(found[:2], found[2])


def _visitors_differ(ledger: Ledger) -> NDArray[np.bool_]:
    """For each segment. Then even two variants that are always offered together get their own mixes."""
    offers, successes = ledger.offers
    rates = successes / np.maximum(offers, 1)
    low, high = rates.min(-1, keepdims=True, where=offers > 0, initial=1), rates.max(-1, keepdims=True)
    return np.asarray(high - low > _ALIKE * np.minimum(low, 1 - high))
