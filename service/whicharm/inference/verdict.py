"""Decides whether a variant has won, and which still might. `reports.verdict` puts that into words.

Under a half-life the best variant is taken to change. `is_lasting` is then false, and no variant wins or is
out.
"""

from typing import NamedTuple

import numpy as np

from whicharm.inference.sequential_test import SequentialTest
from whicharm.policies import Bools, Floats


class Winners(NamedTuple):
    """Each array is (..., K), and true for one variant of a run at most."""

    named: Bools
    # Has beaten the others within the window, but perhaps only because their rewards come later.
    withheld: Bools


def winners(test: SequentialTest, enabled: Bools, is_lasting: bool, late_rewards: Floats) -> Winners:
    """Returns the variant that has beaten every other, as named or as withheld.

    It is withheld if a rival's late rewards would close half of the gap. `late_rewards` is what each
    variant's late rewards are worth in all, rescaled.
    """
    proven, withheld = test.winners(enabled) & is_lasting, np.zeros(late_rewards.shape, bool)
    if (places := np.flatnonzero(proven.reshape(-1, len(enabled)).any(0))).size:
        rows, late = slice(places[0], places[-1] + 1), late_rewards / np.maximum(test.trials, 1)
        closes = late[..., None, :] - late[..., rows, None] > test.differences(rows).estimate / 2
        withheld[..., rows] = proven[..., rows] & (closes & enabled & test.pairs.beats[..., rows, :]).any(-1)
    return Winners(proven & ~withheld, withheld)


def contenders(test: SequentialTest, enabled: Bools, is_lasting: bool) -> Bools:
    """Returns the enabled variants that none has beaten. All enabled ones if that leaves none."""
    unbeaten = enabled & ~test.beaten(enabled)
    return unbeaten if is_lasting and unbeaten.any() else enabled
