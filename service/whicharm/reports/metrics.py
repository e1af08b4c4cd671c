"""What a report says of each further metric."""

from typing import Annotated

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from whicharm.history.progress import MetricProgress
from whicharm.learners.rates.posterior import interval
from whicharm.model.metric import Direction
from whicharm.model.validation import means
from whicharm.reports.evidence import MetricEvidence
from whicharm.reports.guardrails import Guardrail
from whicharm.reports.verdict import Comparison, comparisons


class MetricVariant(Struct):
    name: str
    trials: Annotated[int, means("Those that the metric covers.")]
    rewarded: Annotated[int, means("The trials with a counted reward.")]
    observed_rate: Annotated[float | None, means("The mean reward of its own trials so far, in your units.")]
    rate: Annotated[float | None, means("The mean reward had it been given to every trial, in your units.")]
    interval: Annotated[tuple[float, float] | None, means("At 95%, for `rate`.")]


class MetricReport(Struct):
    name: str
    direction: Direction
    matured_trials: int
    variants: list[MetricVariant]
    comparisons: list[Comparison]
    harmed: Annotated[list[str] | UnsetType, means("The variants that a guardrail has caught.")] = UNSET
    cleared: Annotated[list[str] | UnsetType, means("Those for which it rules such harm out.")] = UNSET


def describe_metric(
    evidence: MetricEvidence, progress: MetricProgress, leader: int, guardrail: Guardrail | None
) -> MetricReport:
    """`leader` is the main metric's."""
    metric, names = evidence.metric, evidence.experiment.roster.names
    trials, rewarded, _, _ = (array.sum(0) for array in evidence.totals.counts)
    observed, has_rate = evidence.observed_rates(slice(None)), evidence.has_rate
    rates, (low, high) = evidence.posterior.rates, interval(evidence.posterior)
    variants = [
        MetricVariant(
            name,
            int(trials[at]),
            int(rewarded[at]),
            metric.in_units(observed[at]) if trials[at] else None,
            metric.in_units(rates[at]) if has_rate[at] else None,
            metric.interval_in_units(low[at], high[at]) if has_rate[at] else None,
        )
        for at, name in enumerate(names)
    ]
    report = MetricReport(
        metric.name, metric.direction, progress.matured, variants, comparisons(evidence, leader)
    )
    if guardrail:
        report.harmed = [names[at] for at in sorted(progress.harmed)]
        report.cleared = [names[at] for at in np.flatnonzero(guardrail.cleared)]
    return report
