"""Pure functions from evidence to an allocation, vectorised over any leading axes."""

from whicharm.policies.allocation import allocate, epoch_length
from whicharm.policies.best import probability_best
from whicharm.policies.evidence import Evidence, Floats
from whicharm.policies.policy import Policy, PolicyName
from whicharm.policies.ucb import indices

__all__ = [
    "Evidence",
    "Floats",
    "Policy",
    "PolicyName",
    "allocate",
    "epoch_length",
    "indices",
    "probability_best",
]
