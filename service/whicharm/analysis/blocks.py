"""The unit that the verdict and the gain are summed from."""

from dataclasses import dataclass

import numpy as np

from whicharm.policies import Floats


@dataclass(frozen=True)
class Block:
    """Trials that were drawn from one allocation. Each array is (..., K); rewards are rescaled."""

    allocation: Floats  # NaN where a variant was not on offer
    trials: Floats
    successes: Floats
    squares: Floats
    segment: int = 0

    def residuals(self, centre: Floats) -> tuple[Floats, Floats]:
        """Σ(r − centre) and Σ(r − centre)², for each variant."""
        first = self.successes - centre * self.trials
        return first, np.maximum(self.squares - centre * (self.successes + first), 0)
