"""An allocation is a policy's weights, normalised, on top of its floor."""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from whicharm.policies import thompson, ucb
from whicharm.policies.evidence import Evidence, Floats
from whicharm.policies.policy import Policy

Goal = Literal["earn", "decide"]

EPOCH_GROWTH_PERCENT = 3
# The share of the traffic that `decide` spreads evenly.
DECIDE_SHARE = 0.4


def epoch_length(trials: float) -> int:
    """How many decisions an allocation computed after `trials` may serve."""
    return max(1, math.ceil(trials * EPOCH_GROWTH_PERCENT / 100))


def minimum_shares(min_share: float, goal: Goal, beaten: NDArray[np.bool_]) -> Floats:
    """A bandit starves its own comparison, so `decide` keeps traffic on each variant until it is beaten."""
    undecided = DECIDE_SHARE / beaten.shape[-1] if goal == "decide" else 0.0
    return np.maximum(min_share, np.where(beaten, 0.0, undecided))


def promised_share(policy: Policy, min_share: float) -> float:
    """The floor that the rules keep for good: infinite where the policy's own is always enough."""
    return math.inf if policy.name in ("tuned_thompson", "uniform") else min_share


def allocate(policy: Policy, evidence: Evidence, decisions: int, minimum: Floats | float = 0.0) -> Floats:
    """Each variant's probability for the next `decisions` (at least 1). `minimum` is at most 1/K."""
    weights = _weights(policy, evidence, decisions)
    shares = weights / weights.sum(-1, keepdims=True)
    floors = np.broadcast_to(np.maximum(_floor(policy, evidence), minimum), shares.shape)
    allocation: Floats = floors + np.maximum(1 - floors.sum(-1, keepdims=True), 0) * shares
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
    if policy.name == "uniform":
        return 1 / int(evidence.trials.shape[-1])
    return thompson.tuned_floor(evidence) if policy.name == "tuned_thompson" else 0.0
