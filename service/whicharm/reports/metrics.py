"""What a report says of each further metric."""

from itertools import compress
from typing import Annotated

from msgspec import UNSET, Struct, UnsetType

from whicharm.inference.lift import Lift, LiftInterval
from whicharm.learners.learner import ALL_STRATA
from whicharm.model.metric import Direction
from whicharm.model.validation import means
from whicharm.reports.comparisons import Comparison, VarianceRemoved, comparisons
from whicharm.reports.guardrails import GuardrailResults
from whicharm.reports.metric_results import MetricResults
from whicharm.reports.variants import rates_in_units


class MetricVariant(Struct):
    name: str
    trials: Annotated[int, means("Those that the metric covers.")]
    rewarded: Annotated[int, means("The trials with a counted reward.")]
    observed_rate: Annotated[float | None, means("The mean reward of its own trials so far, in your units.")]
    rate: Annotated[float | None, means("The mean reward had it been given to every trial, in your units.")]
    interval: Annotated[tuple[float, float] | None, means("At 95%, for `rate`.")]
    lift: Lift
    lift_interval: LiftInterval


class MetricReport(Struct):
    name: str
    direction: Direction
    matured_trials: Annotated[int, means("Trials whose outcome in this metric is final.")]
    variants: list[MetricVariant]
    comparisons: list[Comparison]
    variance_removed: VarianceRemoved
    harmed: Annotated[list[str] | UnsetType, means("The variants that a guardrail has caught.")] = UNSET
    cleared: Annotated[
        list[str] | UnsetType, means("Those for which it rules such harm out; none if blind.")
    ] = UNSET
    retracted: Annotated[list[str] | UnsetType, means("Those whose catch was not borne out.")] = UNSET


def describe_metric(results: MetricResults, leader: int, guardrail: GuardrailResults | None) -> MetricReport:
    """Reports a further metric, comparing each variant with the control and the main metric's `leader`."""
    metric, names, counts = results.metric, results.roster.names, results.totals.counts
    trials, rewarded = counts.trials.sum(0), counts.rewarded.sum(0)
    variants = [
        MetricVariant(names[slot], int(trials[slot]), int(rewarded[slot]), *rates)
        for slot, rates in enumerate(rates_in_units(results, results.estimate, ALL_STRATA))
    ]
    compared = comparisons(results, leader)
    report = MetricReport(
        metric.name,
        metric.direction,
        results.progress.matured,
        variants,
        compared,
        results.test.variance_removed(),
    )
    if guardrail:
        report.harmed = list(compress(names, guardrail.harmed))
        report.cleared = list(compress(names, guardrail.cleared))
        report.retracted = list(compress(names, guardrail.retracted))
    return report
