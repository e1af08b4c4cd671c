"""The verdict, as a report words it."""

import math
from datetime import datetime
from itertools import compress
from typing import Annotated

import numpy as np
from msgspec import Struct

from whicharm import policies
from whicharm.history.trials import first_time
from whicharm.inference.sequential_test import SequentialTest
from whicharm.model.clock import to_datetime
from whicharm.model.experiment import Experiment
from whicharm.model.validation import means
from whicharm.reports.metric_results import MetricResults

# An even split of two variants gives an overlap of a quarter of the trials.
_THIN_OVERLAP = 0.01


class Comparison(Struct):
    variant: str
    versus: str
    difference: float | None
    interval: tuple[float, float] | None
    beats: Annotated[bool, means("Whether `variant` is proven better, in the metric's direction.")]
    lift: Annotated[float | None, means("The difference over the rate of `versus`, if that is positive.")]
    lift_interval: tuple[float, float] | None


class Verdict(Struct):
    winner: Annotated[str | None, means("The variant that has beaten every other enabled one.")]
    leader: Annotated[str | None, means("The contender that looks best so far.")]
    contenders: Annotated[list[str], means("The enabled variants that none has beaten.")]
    matured_trials: Annotated[int, means("Trials whose outcome is final.")]
    judged_trials: Annotated[int, means("The matured trials that the last checkpoint took in.")]
    first_matures_at: datetime | None
    message: str
    comparisons: list[Comparison]


def describe_verdict(main: MetricResults) -> Verdict:
    experiment, test, leader, metric = main.experiment, main.test, main.leader, main.metric
    names, (named, withheld) = main.roster.names, main.winners
    first_trial_ms = first_time(main.connection, experiment)
    verdict = Verdict(
        winner=names[leader] if named[leader] else None,
        leader=names[leader] if main.estimate.has_rewards else None,
        contenders=list(compress(names, main.contenders)),
        matured_trials=main.progress.matured,
        judged_trials=test.judged_trials,
        first_matures_at=None if first_trial_ms is None else to_datetime(first_trial_ms + metric.window_ms),
        message="",
        comparisons=comparisons(main, leader),
    )
    if withheld[leader]:
        verdict.message = (
            f"“{names[leader]}” has beaten the others within the window, but more of their rewards come"
            " late, which may be all the difference. Widen `window_seconds` to count those."
        )
    else:
        progress = f"{_state_of_play(experiment, verdict)} {_next_step(experiment, test, leader)}"
        verdict.message = _settled_message(experiment, verdict) or progress
    return verdict


def comparisons(results: MetricResults, leader: int) -> list[Comparison]:
    """Compares each variant with the control and with the leader, on one metric."""
    metric, names, compared = results.metric, results.roster.names, []
    test, beats = results.test, results.test.pairs.beats
    for versus in dict.fromkeys((results.roster.control, leader)):
        observed = metric.in_units(test.successes[versus] / max(test.trials[versus], 1))
        row = zip(*(array[0].tolist() for array in test.differences(slice(versus, versus + 1))), strict=True)
        for at, (*gaps, rate) in enumerate(row):
            if at == versus:
                continue
            comparison = Comparison(names[at], names[versus], None, None, bool(beats[at, versus]), None, None)
            if not math.isnan(rate):
                # The row holds `versus` minus each other variant, so it is negated.
                difference, *ends = (0 - gap * metric.unit for gap in gaps)
                comparison.difference, comparison.interval = difference, (min(ends), max(ends))
                base = metric.in_units(rate)
                if (
                    min(base, observed) > 1e-9 * metric.span
                    and not results.learner_type.earns_nothing_because
                ):
                    least = -1 if metric.low >= 0 else -math.inf  # no rate can fall by more than itself
                    lift, low, high = (max(each / base, least) for each in (difference, *sorted(ends)))
                    comparison.lift, comparison.lift_interval = lift, (low, high)
            compared.append(comparison)
    return compared


def _settled_message(experiment: Experiment, verdict: Verdict) -> str | None:
    """Returns the verdict's message if there is a winner, or if there cannot be one now. Otherwise None."""
    if verdict.winner is not None:
        caveat = " That is over all segments together; one of them may favour another."
        others = "variant" if experiment.roster.enabled.all() else "enabled variant"
        message = f"“{verdict.winner}” wins: it has beaten every other {others}."
        return message + caveat if experiment.segments else message
    if not experiment.is_lasting:
        ahead = f" “{verdict.leader}” is ahead for now." if verdict.leader else ""
        return f"There is no lasting winner: `half_life_seconds` says that the best variant changes.{ahead}"
    if verdict.first_matures_at is None:
        return "No trials yet."
    if experiment.roster.enabled.sum() < 2:
        return "Only one variant is enabled, so there is nothing to compare."
    if not verdict.matured_trials:
        return (
            "No winner yet: a trial is judged only after its window closes, and the first closes on"
            f" {verdict.first_matures_at:%Y-%m-%d at %H:%M} UTC."
        )
    return None


def _state_of_play(experiment: Experiment, verdict: Verdict) -> str:
    beaten = int(experiment.roster.enabled.sum()) - len(verdict.contenders)
    out = f" {beaten:,} of the variants {'is' if beaten == 1 else 'are'} beaten." if beaten else ""
    ahead = f" “{verdict.leader}” is ahead, which may still be chance." if verdict.leader else ""
    trials = "trial" if verdict.matured_trials == 1 else "trials"
    return f"No winner after {verdict.matured_trials:,} matured {trials}.{ahead}{out}"


def _next_step(experiment: Experiment, test: SequentialTest, leader: int) -> str:
    definition, enabled = experiment.definition, experiment.roster.enabled
    if definition.state != "running":
        return f"The experiment is {definition.state}, so it gets no more trials."
    if not definition.traffic:
        return "It enrols nobody while `traffic` is 0."
    if test.judged_trials and (unjudged := enabled & ~test.offered).any():
        name = experiment.roster.names[unjudged.argmax()]
        return f"“{name}” is new, and waits for its first trials to be judged."
    if test.planned and test.judged_trials < test.planned:
        return f"The planned look comes at {test.planned:,} trials."
    if test.planned:
        return f"The planned look at {test.planned:,} trials proved no variant better than all the others."
    if definition.goal == "decide" or not definition.policy.kind.learns:
        return "It needs more traffic, or the variants hardly differ."
    if policies.promised_share(definition.policy, definition.min_share):
        return "It needs more traffic; `goal: decide` gets there sooner, at some cost in reward."
    overlaps = test.pairs.totals(slice(leader, leader + 1)).overlap[0]
    rivals = enabled & ~test.pairs.beats[leader] & (np.arange(len(enabled)) != leader)
    thin = (overlaps[rivals] < _THIN_OVERLAP * test.judged_trials / enabled.sum()).any()
    overlap = "leaves almost no overlap" if thin else "may leave too little overlap"
    return (
        f"`{definition.policy.name}` {overlap} between the variants to compare them on."
        " Set `min_share`, or `goal: decide`."
    )
