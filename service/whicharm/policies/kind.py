"""What a policy is handed, and what each kind of policy declares about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]


@dataclass(frozen=True)
class Evidence:
    """The counts of the K variants on offer, shaped (..., K) and possibly fractional."""

    successes: Floats
    trials: Floats
    priors: Floats | None = None  # (..., K, 2): each variant's alpha and beta, or NaN where it has none
    # (..., 1): the experiment's number of trials before variance matching and borrowing.
    experiment_trials: Floats | None = None
    dispersion: Floats | float = 1.0  # the rewards' variance, as a share of that of 0-or-1 rewards
    weights: Floats | float = 1.0  # (K,): the variants' own, for a fixed split
    wants_verdict: bool = False  # whether the goal is `decide`
    # What each variant would have earned over the pooled rate on all the trials, in units of the noise.
    advantages: Floats = field(default_factory=lambda: np.zeros(1))
    # These two say nothing until a variant has retired. `learners/rates/turnover.py` explains them.
    live_share: float = 1.0
    seniority: Floats | float = 0.0

    @property
    def failures(self) -> Floats:
        """Trials minus successes, never below 0. A trial that still awaits its reward is a failure."""
        return np.maximum(self.trials - self.successes, 0.0)


class Proposal(NamedTuple):
    """How a policy or a learner would share the traffic, before the floors that the definition asks for."""

    weights: Floats  # on any scale; they share out what the floors leave
    floors: Floats | float  # the least probability that it wants for each


@dataclass(frozen=True)
class Kind:
    """One kind of policy. To add one, declare it in a file of its own and list it in `policy.KINDS`.

    `weights`, `check`, `index` and `regret_bound` also get the policy's parameters, by keyword.
    """

    name: str
    # Given the evidence and the number of decisions to make, returns each variant's weight, on any scale.
    weights: Callable[..., Floats]
    # Given the evidence, returns the least probability of each variant, if the policy keeps one of its own.
    floor: Callable[[Evidence], Floats | float] | None = None
    # Whether rewards that vary less than 0-or-1 ones count as more trials.
    matches_variance: bool = False
    # Whether it is handed the posterior, which is free of the base rate, in place of the counts as observed.
    reads_posterior: bool = False
    # Whether it is handed the advantages, which are summed period by period and assume nothing of the rates.
    reads_advantages: bool = False
    # False if the weights ignore the evidence.
    learns: bool = True
    # The type of each parameter that a definition may give it. `check` raises ValueError for wrong ones.
    parameters: Mapping[str, object] = field(default_factory=dict)
    check: Callable[..., None] | None = None
    # Given the evidence, returns each variant's upper confidence bound, for the report.
    index: Callable[..., Floats] | None = None
    # Given the gaps to the best rate and the decisions so far, bounds each worse variant's expected trials.
    regret_bound: Callable[..., Floats] | None = None
