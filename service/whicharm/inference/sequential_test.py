"""The sequential test of which variant has beaten which. It is valid however often it is read.

The service and the simulator both add trials to `pairs` as these reach each age, and then call `judge`.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from whicharm.inference.contrast import RHO, Contrast
from whicharm.inference.pairwise import ALL, PairwiseSums
from whicharm.policies import Bools, Floats
from whicharm.stats.sums import Extremes

FALSE_WINNER_RATE = 0.05
# With `planned_trials`, the one look takes this much of that rate, and the sequence the rest.
LOOK_RATE = 0.04


class Terms(NamedTuple):
    """What a sequential test needs to know of its metric."""

    ends: tuple[float, float] = (0.0, 1.0)  # of the declared range, as excess
    has_planned_look: bool = False
    metrics: int = 1  # how many metrics share the error rate
    rho: float = RHO
    # Retired variants keep their share of the error rate. Otherwise retiring all but the luckiest and the
    # unluckiest of many equals would make a winner.
    retired: int = 0


class SequentialTest:
    def __init__(self, pairs: PairwiseSums, terms: Terms, extremes: Extremes) -> None:
        self.pairs = pairs
        self.terms = terms
        self.extremes = extremes
        # Above 0 where i beats j: the difference's lower bound at the time that this was shown.
        self.proven = np.zeros(pairs.sums.shape[4:])

    @property
    def trials(self) -> Floats:
        """Each variant's trials that have reached the youngest age."""
        return np.asarray(self.pairs.trials[0].sum(0))

    @property
    def final_trials(self) -> Floats:
        return np.asarray(self.pairs.trials[-1].sum(0))

    @property
    def judged_trials(self) -> int:
        """How many trials have reached the final age."""
        return round(float(self.final_trials.sum(-1).max()))

    @property
    def rivals(self) -> int:
        """How many other variants each is tested against."""
        return max(
            1, int(self.trials.reshape(-1, self.proven.shape[-1]).any(0).sum()) - 1 + self.terms.retired
        )

    @property
    def alpha(self) -> float:
        """The error rate of each pair's confidence sequence."""
        rate = FALSE_WINNER_RATE - LOOK_RATE * self.terms.has_planned_look
        return rate / (self.rivals * self.terms.metrics)

    @property
    def beats(self) -> Bools:
        return self.proven > 0

    def contrast(self, rows: slice = ALL, segment: int | None = None) -> Contrast:
        return self.pairs.contrast(self.extremes, rows, segment, self.terms.rho)

    def against_all(self, variant: int, segment: int | None = None) -> Contrast:
        """Compares the variant in one slot with each variant, as (..., K)."""
        return self.contrast(slice(variant, variant + 1), segment).at((..., 0, ALL))

    def keep(self, slots: list[int]) -> None:
        """Drops every variant but those in `slots`. What is known of a pair depends on no third variant."""
        self.pairs.keep(slots)
        self.proven = self.proven[np.ix_(slots, slots)]

    def judge(self) -> None:
        """Records in `proven` the pairs whose difference over the whole window has crossed the boundary."""
        if not self.pairs.trials[-1].any():
            return
        alpha, least = self.alpha, np.zeros(self.proven.shape)
        for rows in self.pairs.bands():
            contrast = self.contrast(rows)
            least[..., rows, :] = self._lower_bounds(contrast, contrast.margin(alpha), alpha)
        self._record(least)

    def judge_anew(self, look: Bools | None = None) -> None:
        """Forgets every proof but the planned `look`'s, and judges the sums as they are."""
        self.proven *= False if look is None else look
        self.judge()

    def take_planned_look(self, first_trials: PairwiseSums, earlier: Bools | None = None) -> Bools:
        """Runs a fixed-horizon z-test on the sums of the planned trials, and returns who beat whom in it.

        In a recount, pass the earlier result as `earlier`: the z-test then tries only those wins.
        """
        alpha, least = LOOK_RATE / self.rivals, np.zeros(self.proven.shape)
        for rows in first_trials.bands():
            contrast = first_trials.contrast(self.extremes, rows)
            margin = -ndtri(alpha / 2) * np.sqrt(contrast.variance)
            least[..., rows, :] = self._lower_bounds(contrast, margin, alpha)
        least *= True if earlier is None else earlier
        self._record(least)
        return least > 0

    @np.errstate(divide="ignore", invalid="ignore")
    def own_rates(self, segment: int | None = None) -> tuple[Floats, Floats]:
        """Returns each variant's rate and that estimate's variance. Both are NaN if it overlaps no other.

        A variant that joined late met other times. So each rate is carried over to all the trials of the
        *anchor*, the variant most often on offer, by how the two compared side by side.
        """
        contrast, variants = self.contrast(ALL, segment), np.arange(len(self.proven))
        overlaps = np.where(variants[:, None] == variants, 0, np.nan_to_num(contrast.overlap))
        anchor = self.pairs.sums[0, 0, 0].sum(0).diagonal().argmax()
        meets_anchor = overlaps[:, anchor] > 0
        pair = contrast.at((variants, np.where(meets_anchor, anchor, overlaps.argmax(-1))))
        whole = contrast.own[anchor, anchor]
        # Outcomes that all lie on one side of 0 move in proportion, and others by a difference.
        is_one_sided = self.extremes.lowest * self.extremes.highest >= 0
        factor = np.where(meets_anchor & is_one_sided & (pair.other != 0), whole / pair.other, 1)
        rates = np.where(meets_anchor, whole + factor * pair.difference, pair.own)
        rates[anchor] = whole
        variances = factor**2 * pair.variance / (1 + pair.own_trials / pair.other_trials)
        return np.where(overlaps.any(-1), rates, np.nan), np.where(overlaps.any(-1), variances, np.nan)

    def variance_removed(self, segment: int | None = None) -> float | None:
        """Returns the share of the noise that predictions took out of the most served variant's comparisons.

        Each comparison counts by its evidence. It is None without predictions, or before any comparison.
        """
        if not self.pairs.has_predictions:
            return None
        slot = int(self.trials.argmax())
        contrast = self.against_all(slot, segment)
        is_compared = (contrast.overlap > 0) & (np.arange(len(self.proven)) != slot)
        if not is_compared.any():
            return None
        shares, overlaps = contrast.variance_removed[is_compared], contrast.overlap[is_compared]
        return max(float(np.average(shares, weights=overlaps)), 0.0)

    def has_head_start(self) -> bool:
        """Returns whether the rewards so far would mislead, since some variants' come sooner than others'."""
        return bool(self.against_all(int(self.trials.argmax())).has_head_start.any())

    def beaten(self, enabled: Bools) -> Bools:
        """Returns a mask of the variants that some enabled variant has beaten."""
        return np.asarray((self.beats & enabled[..., None]).any(-2))

    def winners(self, enabled: Bools) -> Bools:
        """Returns a mask of the variant, if any, that beats every other enabled one."""
        wins = (self.beats & enabled).sum(-1)
        winners: Bools = enabled & (wins > 0) & (wins == enabled.sum() - 1)
        return winners

    def _lower_bounds(self, contrast: Contrast, margin: Floats, alpha: float) -> Floats:
        """Returns the difference less `margin` where that proves the first variant better, and else 0."""
        lead = contrast.difference
        is_proven = contrast.is_whole & (lead > margin) & (lead > contrast.unseen(alpha, self.terms.ends))
        return np.where(is_proven, lead - margin, 0)

    def _record(self, least: Floats) -> None:
        if (is_new := (least > 0) & ~self.beats).any():
            self.proven[is_new.mT] = 0  # a pair that reverses keeps only its later result
            self.proven[is_new] = least[is_new]
