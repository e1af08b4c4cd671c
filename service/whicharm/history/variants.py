"""What a report says of each variant."""

import math

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from whicharm import policies
from whicharm.analysis import posterior
from whicharm.history import totals
from whicharm.model import counts
from whicharm.model.counts import Advice, Counts
from whicharm.model.experiment import Experiment
from whicharm.policies import Floats


class Posterior(Struct):
    alpha: float
    beta: float


class VariantReport(Struct):
    name: str
    enabled: bool
    trials: int
    successes: float
    failures: float
    pending: int
    rate: float | None
    interval: tuple[float, float] | None
    posterior: Posterior
    probability_best: float | None
    allocation: float
    index: float | UnsetType | None = UNSET


def variants(experiment: Experiment, stored: totals.Totals, advice: Advice) -> list[VariantReport]:
    evidence, enabled = counts.evidence(experiment, stored.counts), experiment.enabled
    expired = stored.expired.sum(0)
    pending = evidence.trials - stored.counts.rewarded.sum(0) - expired
    successes = stored.counts.successes.sum(0) + experiment.missing * expired
    low, high = posterior.rate_interval(evidence.successes, evidence.trials)
    alpha, beta = posterior.posterior(evidence)
    best, indices = np.full((2, len(enabled)), np.nan)
    best[enabled] = policies.probability_best(alpha[enabled], beta[enabled])
    ranked = policies.indices(experiment.definition.policy, counts.restrict(evidence, enabled))
    if ranked is not None:
        indices[enabled] = ranked
    allocation, in_units = _next_allocation(experiment, stored.counts, advice), experiment.in_units
    return [
        VariantReport(
            name=variant.name,
            enabled=variant.enabled,
            trials=int(trials),
            successes=float(successes[at]),
            failures=max(0.0, float(trials - pending[at] - successes[at])),
            pending=int(pending[at]),
            rate=in_units(evidence.successes[at] / trials) if trials else None,
            interval=(in_units(low[at]), in_units(high[at])) if trials else None,
            posterior=Posterior(float(alpha[at]), float(beta[at])),
            probability_best=defined(best[at]),
            allocation=float(allocation[at]),
            index=UNSET if ranked is None else defined(indices[at]),
        )
        for at, (variant, trials) in enumerate(
            zip(experiment.definition.variants, evidence.trials, strict=True)
        )
    ]


def _next_allocation(experiment: Experiment, stored: Counts, advice: Advice) -> Floats:
    if experiment.definition.state == "running":
        return np.nan_to_num(
            counts.allocation(experiment, stored, advice, policies.epoch_length(stored.trials.sum()))
        )
    allocation = np.zeros(len(experiment.enabled))
    allocation[experiment.default] = 1
    return allocation


def defined(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
