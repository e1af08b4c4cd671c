"""A fixed split, as in a classic A/B test: even, unless the variants have weights."""

import numpy as np

from whicharm.policies.kind import Evidence, Floats, Kind


def _shares(evidence: Evidence) -> Floats:
    weights = np.broadcast_to(evidence.weights, evidence.trials.shape)
    shares: Floats = weights / weights.sum(-1, keepdims=True)
    return shares


UNIFORM = Kind("uniform", lambda evidence, decisions: _shares(evidence), floor=_shares, learns=False)
