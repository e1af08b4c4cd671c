"""Policies: pure functions from evidence to a proposed allocation, vectorised over any leading axes."""

from whicharm.policies.best import probability_best
from whicharm.policies.kind import Bools, Evidence, Floats, Proposal
from whicharm.policies.policy import (
    KINDS,
    Goal,
    Policy,
    PolicyName,
    epoch_length,
    indices,
    promised_share,
    propose,
)

__all__ = [
    "KINDS",
    "Bools",
    "Evidence",
    "Floats",
    "Goal",
    "Policy",
    "PolicyName",
    "Proposal",
    "epoch_length",
    "indices",
    "probability_best",
    "promised_share",
    "propose",
]
