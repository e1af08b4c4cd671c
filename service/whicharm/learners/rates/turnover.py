"""What the retirements so far say of the time that is left for exploring the present variants."""

from typing import Self

import numpy as np
from msgspec import Struct

from whicharm.stats.cohorts import Cohorts, WeighedCohorts
from whicharm.stats.sums import Packed

# Retired variants' trials count only so far, or a slot would explore its new variants less with each year.
_LEAST_LIVE_SHARE = 0.1


class Turnover(Struct, frozen=True):
    live_share: float  # of all trials, those whose variant has not retired
    # (..., 1, K): the share of the variants that were first served in a later phase than each.
    seniority: Packed

    @classmethod
    def of(cls, cohorts: Cohorts, weighed: WeighedCohorts) -> Self | None:
        """Returns None unless a variant has retired with trials."""
        if cohorts.live_share == 1:
            return None
        is_served = np.moveaxis(weighed.periods.trials.sum((-3, -2)) > 0, 0, -1)
        first = np.where(is_served, weighed.phases, np.inf).min(-1)
        seniority = (first[..., None, :] > first[..., None]).mean(-1)
        return cls(max(cohorts.live_share, _LEAST_LIVE_SHARE), Packed.of(seniority[..., None, :]))
