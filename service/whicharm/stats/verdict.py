"""Decides which variant leads and whether it has won. `reports.verdict` puts that into words.

Where evidence fades with a half-life, no variant is beaten for good and none wins: `is_lasting` is false.
"""

from typing import NamedTuple

import numpy as np

from whicharm.policies import Bools, Floats
from whicharm.stats.estimates import shrunk_rates
from whicharm.stats.evidence import as_evidence
from whicharm.stats.sequential_test import SequentialTest
from whicharm.stats.shifts import Shift, shifted
from whicharm.stats.sums import Sums


class Winners(NamedTuple):
    """Each array is (..., K), and true for one variant of a run at most."""

    named: Bools
    # Has beaten the others within the window, but perhaps only because their rewards come later.
    withheld: Bools


def winners(test: SequentialTest, enabled: Bools, is_lasting: bool, late_rewards: Floats) -> Winners:
    """Returns the variant that has beaten every other, unless a rival's late rewards close half the gap.

    `late_rewards` is what each variant's late rewards are worth in all, rescaled.
    """
    proven, withheld = test.winners(enabled) & is_lasting, np.zeros(late_rewards.shape, bool)
    if (places := np.flatnonzero(proven.reshape(-1, len(enabled)).any(0))).size:
        rows, late = slice(places[0], places[-1] + 1), late_rewards / np.maximum(test.trials, 1)
        closes = late[..., None, :] - late[..., rows, None] > test.differences(rows).estimate / 2
        withheld[..., rows] = proven[..., rows] & (closes & enabled & test.pairs.beats[..., rows, :]).any(-1)
    return Winners(proven & ~withheld, withheld)


def contenders(test: SequentialTest, enabled: Bools, is_lasting: bool) -> Bools:
    """Returns the unbeaten enabled variants; all enabled ones if none is left, or evidence fades."""
    unbeaten = enabled & ~test.beaten(enabled)
    return unbeaten if is_lasting and unbeaten.any() else enabled


def leader(sums: Sums, missing: float, shift: Shift | None, among: Bools) -> int:
    """Returns the variant that would have earned most, with each segment counted by its size."""
    evidence = as_evidence(sums, missing, match_variance=True)
    rates = shrunk_rates(*shifted(evidence.successes, evidence.trials, shift))
    earned = np.where(evidence.trials.any(0), sums.trials.sum(-1).clip(0) @ rates, -1)
    return int(np.where(among, earned, -2).argmax())
