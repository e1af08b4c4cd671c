"""A policy's name and parameters."""

from typing import Annotated, Literal, get_args

import msgspec

PolicyName = Literal["tuned_thompson", "thompson", "ucb1", "ucb", "kl_ucb", "uniform"]

MAX_HORIZON = 10**15


class Policy(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    name: PolicyName
    delta: Annotated[float, msgspec.Meta(gt=0, lt=1)] | None = None
    horizon: Annotated[int, msgspec.Meta(ge=2, le=MAX_HORIZON)] | None = None

    def __post_init__(self) -> None:
        # msgspec checks annotations only when it decodes, and policies are also built in code.
        if self.name not in get_args(PolicyName):
            raise ValueError(f"policy must be one of {', '.join(get_args(PolicyName))}")
        given = (self.delta is not None) + (self.horizon is not None)
        if self.name == "ucb" and given != 1:
            raise ValueError(
                'ucb needs exactly one of delta and horizon, such as {"name": "ucb", "horizon": 100000}'
            )
        if self.name != "ucb" and given:
            raise ValueError(f"{self.name} takes neither delta nor horizon; only ucb does")
        if self.delta is not None and not 0 < self.delta < 1:
            raise ValueError("delta must be above 0 and below 1")
        if self.horizon is not None and not 2 <= self.horizon <= MAX_HORIZON:
            raise ValueError(f"horizon must be from 2 to {MAX_HORIZON:,} trials")
