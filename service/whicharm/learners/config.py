"""What a learner needs to know of an experiment's definition."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from whicharm.model.definition import Prior
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.policies import Floats, Goal, Policy


class LearnerConfig(NamedTuple):
    """A learner's settings, from a definition or from the simulator. Arrays are indexed by variant slot."""

    policy: Policy
    goal: Goal = "earn"
    min_share: float = 0.0
    missing: float = 0.0  # the rescaled worth of a trial with no reward
    window_ms: float = 0.0
    half_life_ms: float | None = None
    priors: Floats | None = None  # (K, 2): each variant's own alpha and beta, or NaN
    guardrail_control: int | None = None  # the control's slot, if guardrails compare the others with it
    weights: Floats | float = 1.0  # each variant's weight in a fixed split
    rival_strata: Sequence[int] = ()  # in a duel, the stratum in which each variant is the rival

    @classmethod
    def of(cls, experiment: Experiment, metric: Metric) -> Self:
        definition, roster = experiment.definition, experiment.roster
        priors = np.array([_alpha_and_beta(variant.prior) for variant in roster.variants])
        stratum_of = {stratum.rival: number for number, stratum in enumerate(experiment.strata)}
        return cls(
            definition.policy,
            definition.goal,
            definition.min_share,
            metric.missing,
            metric.window_ms,
            experiment.half_life_ms,
            priors if metric is experiment.metric else None,
            roster.control if experiment.guardrails else None,
            np.array([variant.weight for variant in roster.variants]),
            [stratum_of[rival] for rival in roster.ids if rival in stratum_of],
        )


def _alpha_and_beta(prior: Prior | None) -> tuple[float, float]:
    return (prior.alpha, prior.beta) if prior else (np.nan, np.nan)
