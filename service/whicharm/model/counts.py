"""The running counts that Redis and SQL both keep."""

from dataclasses import dataclass

import numpy as np

from whicharm.policies import Floats


@dataclass(frozen=True)
class Counts:
    """Each is indexed by segment, then variant."""

    trials: Floats
    rewarded: Floats  # trials with a counted reward
    successes: Floats  # the sum of their rescaled rewards
    squares: Floats

    def sums(self, missing: float) -> Floats:
        """Trials, and the sums of what their rewards are worth over the missing reward and of its square."""
        excess = self.successes - missing * self.rewarded
        return np.array([self.trials, excess, self.squares - missing * (self.successes + excess)])
