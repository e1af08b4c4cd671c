"""Decides whether a variant has won, and which still might. `reports.findings` puts that into words.

`is_lasting` is false under a half-life: the best variant may then change, so none wins or is ruled out.
"""

from typing import NamedTuple

import numpy as np

from whicharm.inference.contrast import Contrast
from whicharm.inference.sequential_test import SequentialTest
from whicharm.policies import Bools, Floats


class Winners(NamedTuple):
    """Masks (..., K) of the winner, if any: `named` if it may be announced, and otherwise `withheld`."""

    named: Bools
    # Has beaten the others within the window, but perhaps only because their rewards come later.
    withheld: Bools


def winners(test: SequentialTest, enabled: Bools, is_lasting: bool, late_rewards: Floats) -> Winners:
    """Finds the variant that has beaten every other enabled variant.

    `late_rewards` is what the rewards that came after the window would add to each variant's total.
    """
    proven, withheld = test.winners(enabled) & is_lasting, np.zeros(late_rewards.shape, bool)
    if (places := np.flatnonzero(proven.reshape(-1, len(enabled)).any(0))).size:
        rows, late = slice(places[0], places[-1] + 1), late_rewards / np.maximum(test.final_trials, 1)
        may_close = is_only_quicker(test.contrast(rows), late[..., None, :] - late[..., rows, None])
        withheld[..., rows] = proven[..., rows] & (may_close & enabled & test.beats[..., rows, :]).any(-1)
    return Winners(proven & ~withheld, withheld)


def leads_by_being_quicker(test: SequentialTest, enabled: Bools, leader: int) -> bool:
    """Returns whether a leader, proven or not, may owe its lead to a rival's clearly slower rewards."""
    contrast = test.against_all(leader)
    is_clearly_slower = contrast.is_whole & contrast.has_head_start & enabled
    return bool((is_clearly_slower & is_only_quicker(contrast, np.zeros(1))).any())


def is_only_quicker(contrast: Contrast, late_gain: Floats) -> Bools:
    """Returns whether a longer window might close over half of the first variant's lead.

    `late_gain` is what late rewards have added to the other's rate, beyond what they added to the first's.
    """
    # If the other's rewards come some doublings of age later, the window has cut off about twice as many,
    # each worth its last one. That is raised by four standard errors, as it is read often on few trials.
    lately, one_reward = np.maximum(contrast.other_lately, 0), contrast.size / contrast.other_trials
    cut_off = 2 * contrast.slowness * (lately + 4 * np.sqrt(one_reward * (lately + one_reward)))
    closed = np.maximum(late_gain, cut_off)
    return np.asarray((closed > 0) & (closed > contrast.difference / 2))


def contenders(test: SequentialTest, enabled: Bools, is_lasting: bool) -> Bools:
    """Returns a mask of the enabled, unbeaten variants.

    If there are none, or `is_lasting` is false, it is a mask of all the enabled variants.
    """
    unbeaten = enabled & ~test.beaten(enabled)
    return unbeaten if is_lasting and unbeaten.any() else enabled
