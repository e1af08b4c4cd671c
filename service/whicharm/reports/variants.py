"""What a report says of each variant, overall and in each segment."""

import math
from typing import Annotated

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from whicharm import policies
from whicharm.learners.rates.posterior import interval
from whicharm.model.validation import means
from whicharm.policies import Bools, Floats
from whicharm.reports.evidence import MetricEvidence
from whicharm.stats.beta import Beta


class Posterior(Struct):
    alpha: float
    beta: float


class VariantReport(Struct):
    name: str
    label: str | None
    enabled: bool
    trials: int
    successes: Annotated[float, means("The sum of rewards, rescaled to [0, 1].")]
    failures: float
    pending: Annotated[int, means("Trials still waiting for a reward.")]
    effective_trials: Annotated[float, means("The trials that the policy sees, weighted by delay and age.")]
    observed_rate: Annotated[float | None, means("The mean reward of its own trials so far, in your units.")]
    rate: Annotated[float | None, means("The mean reward had it been given to every trial, in your units.")]
    interval: Annotated[tuple[float, float] | None, means("At 95%, for `rate`.")]
    posterior: Posterior
    probability_best: Annotated[
        float | None, means("The posterior chance of the highest rate. No stopping rule: act on the verdict.")
    ]
    allocation: Annotated[float, means("Its share of the next draws.")]
    index: Annotated[float | UnsetType | None, means("A UCB policy's upper confidence bound.")] = UNSET


class SegmentReport(Struct):
    name: str
    trials: int
    variants: list[VariantReport]


def breakdown(main: MetricEvidence) -> tuple[list[VariantReport], list[SegmentReport]]:
    experiment, trials = main.experiment, main.totals.counts.trials.sum(-1)
    places = list(experiment.segments.values()) or [0]
    allocations = [_next_allocation(main, place) for place in places]
    sizes = trials[places] + 1e-9
    mixed, segments = sizes / sizes.sum() @ np.array(allocations), []
    for (name, place), allocation in zip(experiment.segments.items(), allocations, strict=False):
        own, has_rate = main.allocator.posterior.take(place, -2), main.totals.counts.trials[place] > 0
        variants = _variants(main, own, has_rate, slice(place, place + 1), allocation)
        segments.append(SegmentReport(name, int(trials[place]), variants))
    return _variants(main, main.posterior, main.has_rate, slice(None), mixed), segments


def _variants(
    main: MetricEvidence, posterior: Beta, has_rate: Bools, segments: slice, allocation: Floats
) -> list[VariantReport]:
    experiment, stored, allocator = main.experiment, main.totals, main.allocator
    enabled, policy = experiment.roster.enabled, experiment.definition.policy
    trials, rewarded, _, _ = (array[segments].sum(0) for array in stored.counts)
    expired, effective = stored.expired[segments].sum(0), allocator.sums.trials[segments].sum(0)
    pending, (successes, failures) = trials - rewarded - expired, main.outcomes(segments)
    (alpha, beta), rates, (low, high) = posterior, posterior.rates, interval(posterior)
    observed, (best, indices) = main.observed_rates(segments), np.full((2, len(enabled)), np.nan)
    best[enabled] = main.probability_best(posterior)
    ranked = policies.indices(policy, allocator.evidence(segments, enabled)) if policy.kind.index else None
    if ranked is not None and len(ranked) == 1:
        indices[enabled] = ranked[0]
    in_units = experiment.metric.in_units
    return [
        VariantReport(
            name=variant.name,
            label=variant.label,
            enabled=variant.enabled,
            trials=int(trials[at]),
            successes=float(successes[at]),
            failures=float(failures[at]),
            pending=int(pending[at]),
            effective_trials=max(0.0, float(effective[at])),
            observed_rate=in_units(observed[at]) if trials[at] else None,
            rate=in_units(rates[at]) if has_rate[at] else None,
            interval=experiment.metric.interval_in_units(low[at], high[at]) if has_rate[at] else None,
            posterior=Posterior(float(alpha[at]), float(beta[at])),
            probability_best=_defined(best[at]),
            allocation=float(allocation[at]),
            index=UNSET if ranked is None else _defined(indices[at]),
        )
        for at, variant in enumerate(experiment.definition.variants)
    ]


def _next_allocation(main: MetricEvidence, segment: int) -> Floats:
    if (experiment := main.experiment).definition.state == "running":
        return main.next_allocation(segment)
    allocation = np.zeros(len(experiment.roster))
    allocation[experiment.default] = 1
    return allocation


def _defined(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
