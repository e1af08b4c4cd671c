"""An experiment's report and regret, from its rollups alone."""

import math
from datetime import datetime

import numpy as np
from msgspec import UNSET, Struct, UnsetType
from sqlalchemy import Connection

from whicharm import policies
from whicharm.analysis import posterior
from whicharm.analysis import regret as regrets
from whicharm.history import curve, totals
from whicharm.model import counts
from whicharm.model.clock import to_datetime
from whicharm.model.counts import Counts
from whicharm.model.definition import State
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


class Report(Struct):
    experiment: str
    state: State
    simulated: bool
    as_of: datetime
    trials: int
    late_rewards: int
    variants: list[VariantReport]


class VariantRegret(Struct):
    name: str
    gap: float | None
    trials: int
    regret: float | None


class RegretPoint(Struct):
    trials: int
    regret: float


class Regret(Struct):
    estimate: float | None
    at_most: float | None
    even_split: float | None
    variants: list[VariantRegret]
    curve: list[RegretPoint]


def report(connection: Connection, experiment: Experiment, now_ms: int) -> Report:
    stored = totals.read(connection, experiment)
    definition, trials = experiment.definition, int(stored.counts.trials.sum())
    return Report(
        experiment=experiment.name,
        state=definition.state,
        simulated=definition.simulated,
        as_of=to_datetime(now_ms),
        trials=trials,
        late_rewards=int(stored.late.sum()),
        variants=_variants(experiment, stored),
    )


def regret(connection: Connection, experiment: Experiment) -> Regret:
    evidence = counts.evidence(experiment, totals.read(connection, experiment).counts)
    variants = experiment.definition.variants
    if not evidence.trials.any():
        return Regret(None, None, None, [VariantRegret(each.name, None, 0, None) for each in variants], [])
    points = curve.read(connection, experiment).variant_trials
    points = np.vstack([points[points.sum(1) < evidence.trials.sum()], evidence.trials])
    # Seeded, so that the same history gives the same figures.
    found, span = regrets.regret(evidence, points, np.random.default_rng(0)), experiment.span
    return Regret(
        estimate=float(found.estimate * span),
        at_most=float(found.at_most * span),
        even_split=float(found.even_split * span),
        variants=[
            VariantRegret(each.name, _defined(gap * span), int(trials), _defined(lost * span))
            for each, gap, trials, lost in zip(
                variants, found.gaps, evidence.trials, found.by_variant, strict=True
            )
        ],
        curve=[
            RegretPoint(int(point.sum()), float(lost * span))
            for point, lost in zip(points, found.curve, strict=True)
        ],
    )


def _variants(experiment: Experiment, stored: totals.Totals) -> list[VariantReport]:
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
    allocation, in_units = _next_allocation(experiment, stored.counts), experiment.in_units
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
            probability_best=_defined(best[at]),
            allocation=float(allocation[at]),
            index=UNSET if ranked is None else _defined(indices[at]),
        )
        for at, (variant, trials) in enumerate(
            zip(experiment.definition.variants, evidence.trials, strict=True)
        )
    ]


def _next_allocation(experiment: Experiment, stored: Counts) -> Floats:
    if experiment.definition.state == "running":
        return np.nan_to_num(
            counts.allocation(experiment, stored, policies.epoch_length(stored.trials.sum()))
        )
    allocation = np.zeros(len(experiment.enabled))
    allocation[experiment.default] = 1
    return allocation


def _defined(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
