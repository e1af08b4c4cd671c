"""Applies floors, the least probability of each arm, to every learner's proposal."""

import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.policies import Bools, Floats, Proposal

# The share of the traffic that is spread evenly, for as long as arms have to be compared.
COMPARING_SHARE = 0.4


def required_floors(config: LearnerConfig, offered: Bools, beaten: Bools | bool) -> Floats:
    """Returns each arm's floor from the definition's `min_share`, goal and guardrails.

    A bandit sends trailing arms too little traffic to compare them. So the goal `decide` puts a floor under
    every unbeaten arm, and guardrails put one under the control.
    """
    if config.goal != "decide" and config.guardrail_control is None:
        return np.asarray(offered * config.min_share)
    is_compared = np.arange(offered.shape[-1]) == config.guardrail_control
    if config.goal == "decide":
        is_compared = is_compared | np.logical_not(beaten)
    share = COMPARING_SHARE / np.maximum(offered.sum(-1, keepdims=True), 1)
    floors: Floats = offered * np.maximum(config.min_share, share * is_compared)
    return floors


def with_floors(proposal: Proposal, required: Floats | float = 0.0) -> Floats:
    """Returns probabilities: each arm gets the higher of its two floors, and the weights share out the rest.

    If the floors add up to more than 1, those above `required` are lowered to fit.
    """
    floors = np.maximum(proposal.floors, required)
    left = 1 - floors.sum(-1, keepdims=True)
    if (left < -1e-12).any():  # a required floor has raised a share of a fixed split, so the others give way
        return np.broadcast_to(floors + left * _shares(floors - required), proposal.weights.shape)
    return np.asarray(floors + np.maximum(left, 0) * _shares(proposal.weights))


def _shares(weights: Floats) -> Floats:
    return np.asarray(weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300))
