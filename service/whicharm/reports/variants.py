"""What a report says of each variant, overall and in each segment."""

import math
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from whicharm.inference.lift import Bounded, Lift, LiftInterval, figures
from whicharm.learners.learner import ALL_STRATA, Estimate
from whicharm.model.metric import Metric
from whicharm.model.validation import means
from whicharm.policies import Floats
from whicharm.reports.comparisons import lifts_over_control
from whicharm.reports.metric_results import MetricResults


class Posterior(Struct):
    alpha: float
    beta: float


class VariantReport(Struct):
    name: str
    label: str | None
    enabled: bool
    trials: Annotated[int, means("`successes`, `failures` and `pending` together, except under a mean.")]
    rewarded: Annotated[int, means("The trials with a counted reward.")]
    successes: Annotated[float, means("The sum of rewards, with `reward_range` rescaled to [0, 1].")]
    failures: Annotated[float, means("The rest of the trials that are not pending. In a duel, its losses.")]
    pending: Annotated[int, means("Trials still waiting for a reward.")]
    effective_trials: Annotated[
        float, means("The trials that the policy sees, weighted by delay and age. Under a mean, the events.")
    ]
    observed_rate: Annotated[
        float | None, means("The mean reward of its own trials, with pending ones as `missing_reward`.")
    ]
    rate: Annotated[float | None, means("The mean reward had it been given to every trial, in your units.")]
    interval: Annotated[
        tuple[float, float] | None, means("At 95%, for `rate`. Null while all rewards are equal.")
    ]
    lift: Lift
    lift_interval: LiftInterval
    posterior: Annotated[Posterior, means("The Beta behind `rate`, with `reward_range` rescaled to [0, 1].")]
    probability_best: Annotated[
        float | None, means("The posterior chance of the best rate. No stopping rule: act on the verdict.")
    ]
    allocation: Annotated[float, means("Its share of the next draws.")]
    index: Annotated[float | UnsetType | None, means("A UCB policy's upper confidence bound.")] = UNSET


class SegmentReport(Struct):
    name: str
    trials: int
    variants: list[VariantReport]


class VariantRates(NamedTuple):
    observed_rate: float | None
    rate: float | None
    interval: tuple[float, float] | None
    lift: float | None
    lift_interval: tuple[float, float] | None


def rates_in_units(results: MetricResults, estimate: Estimate, strata: slice) -> list[VariantRates]:
    """Returns each variant's rates in the user's units, and its lift. None where no trial supports one."""
    to_units = results.metric.from_excess
    observed = to_units(results.learner.observed_rates(strata)).tolist()
    rates, *ends = np.where(
        estimate.has_rate, to_units(np.array([estimate.rates, *estimate.interval])), np.nan
    )
    rows = observed, figures(Bounded(rates, *np.sort(ends, 0))), lifts_over_control(results, strata.start)
    return [VariantRates(_defined(own), *rate, *lift) for own, rate, lift in zip(*rows, strict=True)]


def interval_in_units(metric: Metric, low: float, high: float) -> tuple[float, float]:
    """Converts an interval of excess to the user's units, with the lower end first."""
    ends = float(metric.from_excess(low)), float(metric.from_excess(high))
    return min(ends), max(ends)


def describe_variants(main: MetricResults) -> tuple[list[VariantReport], list[SegmentReport]]:
    """Returns a report of each variant over all trials, and a report of each segment."""
    trials, segments = main.totals.counts.trials.sum(-1), []
    strata = list(main.experiment.segments.values()) or [0]
    allocations = [main.next_allocation(stratum) for stratum in strata]
    for (name, stratum), allocation in zip(main.experiment.segments.items(), allocations, strict=False):
        estimate = main.estimate_in(stratum)
        variants = _variants(main, estimate, slice(stratum, stratum + 1), allocation)
        segments.append(SegmentReport(name, int(trials[stratum]), variants))
    sizes = trials[strata] + 1e-9
    overall = sizes / sizes.sum() @ np.array(allocations)
    return _variants(main, main.estimate, ALL_STRATA, overall), segments


def _variants(
    main: MetricResults, estimate: Estimate, strata: slice, allocation: Floats
) -> list[VariantReport]:
    learner, enabled = main.learner, main.roster.enabled
    trials, rewarded, *_ = (array[strata].sum(0) for array in main.totals.counts)
    expired = main.totals.expired[strata].sum(0)
    effective = learner.timeline.sums.trials[strata].sum(0)
    successes, failures = learner.outcomes(strata, unrewarded=expired)
    declared = learner.config.declared
    alpha, beta = declared.belief_from(estimate.scale, estimate.posterior)
    best, indices = np.full((2, len(enabled)), np.nan)
    best[enabled] = estimate.probability_best
    by_stratum = learner.indices(strata, enabled)
    if by_stratum is not None and len(by_stratum) == 1:
        indices[enabled] = declared.rescale(by_stratum[0])
    rates = rates_in_units(main, estimate, strata)
    return [
        VariantReport(
            name=variant.name,
            label=variant.label,
            enabled=variant.enabled,
            trials=int(trials[slot]),
            rewarded=int(rewarded[slot]),
            successes=float(successes[slot]),
            failures=float(failures[slot]),
            pending=int(trials[slot] - rewarded[slot] - expired[slot]),
            effective_trials=max(0.0, float(effective[slot])),
            **rates[slot]._asdict(),
            posterior=Posterior(float(alpha[slot]), float(beta[slot])),
            probability_best=_defined(best[slot]),
            allocation=float(allocation[slot]),
            index=UNSET if by_stratum is None else _defined(indices[slot]),
        )
        for slot, variant in enumerate(main.roster.variants)
    ]


def _defined(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
