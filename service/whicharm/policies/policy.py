"""The list of policies, and how one of them turns evidence into an allocation."""

import math
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from whicharm.policies import thompson, tsallis, ucb, uniform
from whicharm.policies.kind import Bools, Evidence, Floats, Kind

KINDS = {
    kind.name: kind
    for kind in (
        thompson.TUNED,
        thompson.TEXTBOOK,
        ucb.UCB1,
        ucb.UCB,
        ucb.KL_UCB,
        tsallis.TSALLIS_INF,
        uniform.UNIFORM,
    )
}

if TYPE_CHECKING:
    PolicyName = str
else:
    PolicyName = Literal[tuple(KINDS)]
Goal = Literal["earn", "decide"]

EPOCH_GROWTH_PERCENT = 3
# The share of the traffic that the goal `decide` spreads evenly.
DECIDE_SHARE = 0.4

_PARAMETERS = {name: annotation for kind in KINDS.values() for name, annotation in kind.parameters.items()}
_Fields: Any = msgspec.defstruct(
    "_Fields",
    [("name", PolicyName), *((name, annotation, None) for name, annotation in _PARAMETERS.items())],
    frozen=True,
    forbid_unknown_fields=True,
    omit_defaults=True,
)


class Policy(_Fields):  # type: ignore[misc]
    """A policy's name and parameters."""

    def __post_init__(self) -> None:
        # msgspec checks annotations only when it decodes, and policies are also built in code.
        if self.name not in KINDS:
            raise ValueError(f"policy must be one of {', '.join(KINDS)}")
        for name in _PARAMETERS.keys() - self.kind.parameters.keys():
            if getattr(self, name) is not None:
                takers = " and ".join(kind.name for kind in KINDS.values() if name in kind.parameters)
                raise ValueError(f"{self.name} takes no {name}; only {takers} does")
        if self.kind.check:
            self.kind.check(**self.parameters)

    @property
    def kind(self) -> Kind:
        return KINDS[self.name]

    @property
    def parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.kind.parameters}


def allocate(policy: Policy, evidence: Evidence, decisions: int, minimum: Floats | float = 0.0) -> Floats:
    """Returns each variant's probability for the next `decisions`: the weights, on top of the floor.

    `minimum` raises the policy's own floor, and is at most 1/K.
    """
    kind = policy.kind
    weights = kind.weights(evidence, decisions, **policy.parameters)
    shares = weights / weights.sum(-1, keepdims=True)
    floors = np.broadcast_to(np.maximum(kind.floor(evidence) if kind.floor else 0.0, minimum), shares.shape)
    left = 1 - floors.sum(-1, keepdims=True)
    if (left < -1e-12).any():  # `minimum` has raised a share of a fixed split, so the others give way
        shares = (floors - minimum) / np.maximum((floors - minimum).sum(-1, keepdims=True), 1e-300)
        return np.asarray(floors + left * shares)
    allocation: Floats = floors + np.maximum(left, 0) * shares
    return allocation


def indices(policy: Policy, evidence: Evidence) -> Floats | None:
    """Returns each variant's upper confidence bound, or None for a policy that has none."""
    return policy.kind.index(evidence, **policy.parameters) if policy.kind.index else None


def epoch_length(trials: float) -> int:
    """Returns how many decisions an allocation may serve, if it was computed after so many trials."""
    return max(1, math.ceil(trials * EPOCH_GROWTH_PERCENT / 100))


def minimum_shares(
    min_share: float,
    goal: Goal,
    beaten: Bools,
    is_baseline: Bools | bool = False,
    offered: NDArray[np.intp] | None = None,
) -> Floats:
    """Returns the least probability that the experiment's settings give each variant.

    A bandit sends trailing variants too little traffic to compare, so `decide` keeps some on the unbeaten,
    and guardrails keep some on their baseline, the control. `offered` is how many are on offer, if not all.
    """
    is_compared = (~beaten & (goal == "decide")) | is_baseline
    share = DECIDE_SHARE / (beaten.shape[-1] if offered is None else offered)
    return np.maximum(min_share, np.where(is_compared, share, 0.0))


def promised_share(policy: Policy, min_share: float) -> float:
    """Returns the floor that every variant is sure to keep; infinite if the policy has a floor of its own."""
    return math.inf if policy.kind.floor else min_share
