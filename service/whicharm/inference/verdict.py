"""Decides whether a variant has won, and which still might. `reports.verdict` puts that into words.

`is_lasting` is false under a half-life: the best variant may then change, so none wins or is ruled out.
"""

from typing import NamedTuple

import numpy as np

from whicharm.inference.sequential_test import SequentialTest
from whicharm.policies import Bools, Floats


class Winners(NamedTuple):
    """Masks (..., K) of the winner, if any: `named` if it may be announced, and otherwise `withheld`."""

    named: Bools
    # Has beaten the others within the window, but perhaps only because their rewards come later.
    withheld: Bools


def winners(test: SequentialTest, enabled: Bools, is_lasting: bool, late_rewards: Floats) -> Winners:
    """Finds the variant that has beaten every other enabled variant.

    It is withheld if counting late rewards would close over half of its lead on some rival. `late_rewards` is
    what the rewards that came after the window would add to each variant's total, rescaled.
    """
    proven, withheld = test.winners(enabled) & is_lasting, np.zeros(late_rewards.shape, bool)
    if (places := np.flatnonzero(proven.reshape(-1, len(enabled)).any(0))).size:
        rows, late = slice(places[0], places[-1] + 1), late_rewards / np.maximum(test.trials, 1)
        closes = late[..., None, :] - late[..., rows, None] > test.differences(rows).estimate / 2
        withheld[..., rows] = proven[..., rows] & (closes & enabled & test.pairs.beats[..., rows, :]).any(-1)
    return Winners(proven & ~withheld, withheld)


def contenders(test: SequentialTest, enabled: Bools, is_lasting: bool) -> Bools:
    """Returns a mask of the enabled, unbeaten variants.

    If there are none, or `is_lasting` is false, it is a mask of all the enabled variants.
    """
    unbeaten = enabled & ~test.beaten(enabled)
    return unbeaten if is_lasting and unbeaten.any() else enabled
