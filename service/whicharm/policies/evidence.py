"""What a policy learns from."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Evidence:
    """The counts of the K enabled variants, shaped (..., K) and possibly fractional.

    `priors` is (K, 2): each variant's own alpha and beta, or NaN where it has none.
    """

    successes: Floats
    trials: Floats
    priors: Floats | None = None
    # (..., 1): the trials behind the evidence, where scaling or borrowing hides how many those are.
    experiment_trials: Floats | None = None

    @property
    def failures(self) -> Floats:
        """Pending trials included. Rounding in a sum of rewards must not make it negative."""
        return np.maximum(self.trials - self.successes, 0.0)
