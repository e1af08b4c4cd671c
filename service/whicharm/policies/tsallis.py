"""Tsallis-INF (Zimmert and Seldin), a policy for rewards whose distribution may change arbitrarily.

The published form is far too slow at web rates, so rewards are centred on the pooled rate: see
`learners/rates/advantages.py`. That, and reusing an allocation for an epoch, void the paper's bounds.
"""

import numpy as np

from whicharm.policies import thompson
from whicharm.policies.kind import Evidence, Floats, Kind

_NEWTON_STEPS = 20


def _weights(evidence: Evidence, decisions: int) -> Floats:
    """Returns 4/(y + 2·gap)² for each variant's gap to the best advantage, with y making them sum to 1."""
    advantages = np.broadcast_to(evidence.advantages, evidence.trials.shape)
    gaps = 2 * (advantages.max(-1, keepdims=True) - advantages)
    # The sum is convex in y and at least 1 here, so Newton's steps rise to the root.
    y = np.full((*gaps.shape[:-1], 1), 2.0)
    for _ in range(_NEWTON_STEPS):
        shares: Floats = 4 / (y + gaps) ** 2
        y += (shares.sum(-1, keepdims=True) - 1) / (shares**1.5).sum(-1, keepdims=True)
    return shares


TSALLIS_INF = Kind("tsallis_inf", _weights, thompson.shrinking_floor, reads_advantages=True)
