"""The report of a classic A/B test, from the outcomes in a file."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from whicharm.inference import fixed_horizon
from whicharm.inference.fixed_horizon import ALPHA, Difference, Interval, Sample
from whicharm.inference.group_table import Breakdown
from whicharm.inference.health import Check
from whicharm.offline.covariates import adjust
from whicharm.offline.files.results.outcomes import BINARY, SIGNED, PastTest
from whicharm.offline.files.results.source import Shape
from whicharm.offline.files.results.trials import Trials
from whicharm.offline.groups import Grouped, break_down

_SPLIT_ALARM_RATE = 0.001
# With fewer successes or failures, or fewer amounts, than this the normal approximation is rough.
_FEWEST_EVENTS, _FEWEST_AMOUNTS = 10, 30
_SERIOUS_CROSSED_SHARE = 0.01
# Floats underflow to 0 not far below this, so a smaller p-value is reported as this bound.
_SMALLEST_P_VALUE = 1e-300


class VariantTotals(Struct):
    name: str
    trials: int
    total: float  # the successes, or the sum of the amounts
    rate: float
    events: int | UnsetType = UNSET  # under a mean for each event, what `total` is divided by
    adjusted_rate: float | UnsetType = UNSET  # had its users been like all the others, by the covariates


class ClassicComparison(Struct):
    variant: str
    versus: str
    difference: float
    interval: Interval | None
    lift: float | None
    lift_interval: Interval | None
    p_value: float | None
    adjusted_p_value: float | None
    significant: bool


class Analysis(Struct):
    shape: Shape
    columns: dict[str, str]
    test: Literal["two_proportions", "welch"]
    control: str
    unmatured_rows: int
    variants: list[VariantTotals]
    comparisons: list[ClassicComparison]
    health: list[Check]
    variance_removed: float | UnsetType = UNSET
    breakdowns: list[Breakdown] | UnsetType = UNSET


def analyze(
    outcomes: PastTest,
    control: str,
    weights: list[float] | None,
    by: Sequence[str] = (),
    covariates: Sequence[str] = (),
) -> Analysis:
    """Compares each variant with the control. `weights` are the planned split, in the variants' order.

    The results are broken down `by` some of the trials' attributes, and adjusted by the `covariates`.
    """
    samples, trials = _samples(outcomes), outcomes.trials
    variants = [_totals(name, outcomes) for name in samples]
    adjusted = adjust(list(samples.values()), trials, covariates) if trials and covariates else None
    if adjusted:
        samples = dict(zip(samples, adjusted.samples, strict=True))
        for each in variants:
            each.adjusted_rate = samples[each.name].mean
    are_proportions = outcomes.scale == BINARY and not adjusted
    welch = partial(fixed_horizon.welch, shared=adjusted.shared_variance if adjusted else 0.0)
    test = fixed_horizon.two_proportions if are_proportions else welch
    differences = {
        name: test(sample, samples[control]) for name, sample in samples.items() if name != control
    }
    p_values = fixed_horizon.holm(
        [1 if each.p_value is None else each.p_value for each in differences.values()]
    )
    result = Analysis(
        outcomes.shape,
        outcomes.columns,
        "two_proportions" if are_proportions else "welch",
        control,
        outcomes.unmatured_rows,
        variants,
        [
            _comparison(name, control, each, p_value, outcomes.scale)
            for (name, each), p_value in zip(differences.items(), p_values, strict=True)
        ],
        [_split(outcomes, weights), _enough_data(outcomes), *_row_checks(outcomes)],
    )
    if trials:
        result.health.append(_balance(trials, covariates))
    if covariates:
        result.variance_removed = adjusted.variance_removed if adjusted else 0.0
    if trials and by:
        result.breakdowns = break_down(trials, by, list(samples), control)
    return result


def _samples(outcomes: PastTest) -> dict[str, Sample]:
    """Returns what is compared of each variant: under a mean for each event, its trials with an event."""
    return {name: each.sample for name, each in outcomes.event_means.items()} or outcomes.variants


def _totals(name: str, outcomes: PastTest) -> VariantTotals:
    own = outcomes.variants[name]
    if mean := outcomes.event_means.get(name):
        rate = mean.sample.mean
        return VariantTotals(name, int(own.trials), rate * mean.events, rate, mean.events)
    return VariantTotals(name, int(own.trials), own.total, own.mean)


def p_text(p_value: float, digits: int) -> str:
    """Formats a p-value to follow the letter p, as `= 0.03` or `< 1e-300`."""
    return f"= {p_value:.{digits}g}" if p_value > _SMALLEST_P_VALUE else f"< {_SMALLEST_P_VALUE}"


def _comparison(
    variant: str, control: str, found: Difference, adjusted: float, scale: int
) -> ClassicComparison:
    if found.lift_interval and scale != SIGNED:
        # An outcome that is never negative cannot fall by more than all of it.
        found = found._replace(lift_interval=(max(found.lift_interval[0], -1.0), found.lift_interval[1]))
    if found.p_value is None:
        return ClassicComparison(variant, control, *found, None, False)
    found = found._replace(p_value=max(found.p_value, _SMALLEST_P_VALUE))
    return ClassicComparison(variant, control, *found, max(adjusted, _SMALLEST_P_VALUE), adjusted < ALPHA)


def _split(outcomes: PastTest, weights: list[float] | None) -> Check:
    """Checks for a sample ratio mismatch against `weights`, else logged probabilities, else an even split.

    The check fails outright if a variant's logged probability changed during the test.
    """
    if any(greatest > 1.001 * least for least, greatest in outcomes.probabilities.values()):
        message = (
            "The split changed while the test ran, as under a bandit, so these tests do not hold."
            " Use `whicharm report`, or `whicharm evaluate` on this file."
        )
        return Check("allocation_match", False, message, is_serious=True)
    trials = np.array([each.trials for each in outcomes.variants.values()])
    logged = [least for least, _ in outcomes.probabilities.values()]
    shares = np.array(weights or logged or np.ones(len(trials)))
    expected = trials.sum() * shares / shares.sum()
    plan = "--weights" if weights else "the logged probabilities" if logged else "an even split"
    if (p_value := fixed_horizon.split_p_value(trials, expected)) >= _SPLIT_ALARM_RATE:
        return Check("allocation_match", True, f"The trials match {plan} (p {p_text(p_value, 2)}).")
    worst = int(((trials - expected) ** 2 / expected).argmax())
    message = (
        f"{list(outcomes.variants)[worst]!r} has {trials[worst]:,.0f} trials where {plan} would give about"
        f" {expected[worst]:,.0f} (p {p_text(p_value, 2)}). Users were lost or not assigned at random, so"
        " do not trust the comparisons."
    )
    hint = "" if weights or logged else " If the split was not meant to be even, give --weights."
    return Check("allocation_match", False, message + hint, is_serious=True)


def _balance(trials: Trials, covariates: Sequence[str]) -> Check:
    """Checks that the variants got alike users, as they do by any attribute from before the decision."""
    for name in dict.fromkeys([*covariates, *trials.attributes]):
        counts = Grouped.of(trials, name).by_group
        p_value = fixed_horizon.independence_p_value(counts) if len(counts) > 1 else 1.0
        if p_value < _SPLIT_ALARM_RATE / len(trials.attributes):
            result = "the adjusted comparisons" if name in covariates else "its groups"
            message = (
                f"The variants' users differ in `{name}` (p {p_text(p_value, 2)}), so do not trust {result}."
                " Use only what was known before a user got a variant."
            )
            return Check("attribute_balance", False, message, is_serious=name in covariates)
    return Check("attribute_balance", True, "The variants' users are alike in the columns that were named.")


def _enough_data(outcomes: PastTest) -> Check:
    for name, sample in _samples(outcomes).items():
        if outcomes.scale == BINARY and min(sample.total, sample.trials - sample.total) < _FEWEST_EVENTS:
            lack = f"{_FEWEST_EVENTS} {'successes' if sample.total < _FEWEST_EVENTS else 'failures'}"
        elif outcomes.scale != BINARY and sample.trials < _FEWEST_AMOUNTS:
            lack = f"{_FEWEST_AMOUNTS} trials" + " with an event" * bool(outcomes.event_means)
        else:
            continue
        return Check("enough_data", False, f"{name!r} has under {lack}, so intervals and p-values are rough.")
    return Check("enough_data", True, "Every variant has enough data for the test.")


def _row_checks(outcomes: PastTest) -> list[Check]:
    if blank := outcomes.blank_rows:
        message = f"Blank rows, skipped for having no counts: {len(blank):,}. The first is row {blank[0]}."
        return [Check("blank_rows", False, message)]
    if outcomes.gaps:
        message = (
            f"Empty cells between outcomes: {outcomes.gaps:,}. Each is taken as no trial."
            " If they are users who earned nothing, give --missing-reward 0."
        )
        return [Check("empty_cells", False, message)]
    if outcomes.repeated_users is None:
        return []
    crossed = outcomes.crossed_users
    repeated = outcomes.repeated_users - crossed
    merged = "a success if any of their rows is" if outcomes.scale == BINARY else "with the sum of their rows"
    repeats = f"Users with several rows: {repeated:,}. Each counts once, {merged}."
    crossings = (
        f"Users in more than one variant: {crossed:,}. They are left out. Check how they are assigned."
    )
    is_serious = crossed > _SERIOUS_CROSSED_SHARE * sum(each.trials for each in outcomes.variants.values())
    return [
        Check("repeated_users", not repeated, repeats if repeated else "No user repeats within a variant."),
        Check(
            "crossed_users", not crossed, crossings if crossed else "No user is in two variants.", is_serious
        ),
    ]
