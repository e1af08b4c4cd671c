"""Pure functions from evidence to an allocation, vectorised over any leading axes."""

from whicharm.policies.allocation import Goal, allocate, epoch_length, minimum_shares, promised_share
from whicharm.policies.best import probability_best
from whicharm.policies.evidence import Evidence, Floats
from whicharm.policies.policy import Policy, PolicyName
from whicharm.policies.ucb import indices

__all__ = [
    "Evidence",
    "Floats",
    "Goal",
    "Policy",
    "PolicyName",
    "allocate",
    "epoch_length",
    "indices",
    "minimum_shares",
    "probability_best",
    "promised_share",
]
