"""Policies: pure functions from evidence to an allocation, vectorised over any leading axes."""

from whicharm.policies.best import probability_best
from whicharm.policies.kind import Bools, Evidence, Floats
from whicharm.policies.policy import (
    KINDS,
    Goal,
    Policy,
    PolicyName,
    allocate,
    epoch_length,
    indices,
    minimum_shares,
    promised_share,
)

__all__ = [
    "KINDS",
    "Bools",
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
