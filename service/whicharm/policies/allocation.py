"""An allocation is a policy's weights, normalised, on top of its floor."""

import math

import numpy as np

from whicharm.policies import thompson, ucb
from whicharm.policies.evidence import Evidence, Floats
from whicharm.policies.policy import Policy

EPOCH_GROWTH_PERCENT = 3


def epoch_length(trials: float) -> int:
    """How many decisions an allocation computed after `trials` may serve."""
    return max(1, math.ceil(trials * EPOCH_GROWTH_PERCENT / 100))


def allocate(policy: Policy, evidence: Evidence, decisions: int) -> Floats:
    """Each variant's probability for the next `decisions` (at least 1) decisions."""
    weights = _weights(policy, evidence, decisions)
    shares = weights / weights.sum(-1, keepdims=True)
    floor = _floor(policy, evidence)
    allocation: Floats = floor + (1 - shares.shape[-1] * floor) * shares
    return allocation


def _weights(policy: Policy, evidence: Evidence, decisions: int) -> Floats:
    match policy.name:
        case "tuned_thompson":
            return thompson.tuned_weights(evidence)
        case "thompson":
            return thompson.weights(evidence)
        case "ucb1" | "ucb" | "kl_ucb":
            return ucb.weights(policy, evidence, decisions)
        case "uniform":
            return np.ones(evidence.trials.shape)


def _floor(policy: Policy, evidence: Evidence) -> Floats | float:
    return thompson.tuned_floor(evidence) if policy.name == "tuned_thompson" else 0.0
