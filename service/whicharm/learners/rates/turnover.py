"""Tells the default policy how far variants have been replaced, and which of the live ones are older."""

from typing import Self

import numpy as np
from msgspec import Struct

from whicharm.policies import Bools, Floats
from whicharm.stats.cohorts import Cohorts, WeighedCohorts
from whicharm.stats.sums import Packed

# Retired variants' trials count only so far, or a slot would explore its new variants less with each year.
_LEAST_LIVE_SHARE = 0.1


class Turnover(Struct, frozen=True):
    live_share: float  # of all trials, those whose variant has not retired
    ages: Packed  # (..., K): the number of phases since each was first served, or 0 if it never was

    @classmethod
    def of(cls, cohorts: Cohorts, weighed: WeighedCohorts) -> Self | None:
        """Returns None unless a variant has retired with trials."""
        if cohorts.live_share == 1:
            return None
        is_served = np.moveaxis(weighed.periods.trials.sum((-3, -2)) > 0, 0, -1)
        ages = np.where(is_served, len(cohorts.changes_ms) + 1.0 - weighed.phases, 0).max(-1)
        return cls(max(cohorts.live_share, _LEAST_LIVE_SHARE), Packed.of(ages))

    def seniority(self, offered: Bools) -> Floats:
        """Returns, for each variant on offer, the share of those on offer that are newer."""
        ages = self.ages.unpack(len(offered))[..., offered]
        shares: Floats = (ages[..., None, :] < ages[..., None]).mean(-1)
        return shares
