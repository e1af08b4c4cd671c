"""What the judged trials predict of the next ones' outcomes.

Every accumulator subtracts a prediction from each outcome, to take out noise. That adds no bias, because the
prediction is fixed at the checkpoint before the trial.
"""

from typing import NamedTuple, Self

import numpy as np

from whicharm.policies import Floats
from whicharm.stats.beta import Beta
from whicharm.stats.sums import Sums, dispersion


class Forecast(NamedTuple):
    pooled_rate: Floats  # (..., 1): over all variants
    rates: Floats  # (..., K): each variant's, pulled towards the others'
    dispersion: Floats  # (..., 1): see `stats.sums.dispersion`

    @classmethod
    def of(cls, judged: Sums) -> Self:
        pooled = Sums(*np.sum(judged, -1, keepdims=True))
        counts = Beta(judged.total, judged.trials - judged.total)
        pooled_rate = pooled.total / np.maximum(pooled.trials, 1)
        return cls(pooled_rate, counts.plus(counts.prior()).rates, dispersion(pooled))
