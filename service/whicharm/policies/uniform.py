"""An even split, as in a classic A/B test."""

import numpy as np

from whicharm.policies.kind import Kind

UNIFORM = Kind(
    "uniform",
    weights=lambda evidence, decisions: np.ones(evidence.trials.shape),
    floor=lambda evidence: 1 / int(evidence.trials.shape[-1]),
    learns=False,
)
