"""The list of policies, and the functions that apply a policy to evidence."""

import math
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from whicharm.policies import thompson, tsallis, ucb, uniform
from whicharm.policies.kind import Evidence, Floats, Kind, Proposal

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


def propose(policy: Policy, evidence: Evidence, decisions: int) -> Proposal:
    """Returns each variant's weight for the next `decisions` draws, and the policy's own floor."""
    kind = policy.kind
    weights = kind.weights(evidence, decisions, **policy.parameters)
    return Proposal(weights, kind.floor(evidence) if kind.floor else 0.0)


def indices(policy: Policy, evidence: Evidence) -> Floats | None:
    """Returns each variant's upper confidence bound, or None for a policy that has none."""
    return policy.kind.index(evidence, **policy.parameters) if policy.kind.index else None


def epoch_length(trials: float) -> int:
    """Returns how many decisions an allocation may serve, given the trials that it was computed from."""
    return max(1, math.ceil(trials * EPOCH_GROWTH_PERCENT / 100))


def promised_share(policy: Policy, min_share: float) -> float:
    """Returns `min_share`, a variant's least share of traffic, or infinity if the policy has a floor.

    Infinity is only a marker for the policy's floor, whose size varies. 0 means that nothing is promised.
    """
    return math.inf if policy.kind.floor else min_share
