"""What an experiment has gained by moving traffic, and what the testing has cost."""

from typing import NamedTuple

from whicharm.plain.labels import Caption
from whicharm.plain.numbers import NOTHING, amount, exact
from whicharm.reports.gain import Gain, Total, earns_nothing_because
from whicharm.reports.reader import ExperimentDetail

_OVER_AN_EVEN_SPLIT = Caption(
    "Gain over an even split", "How much better it has done than if every variant had had the same traffic."
)
_OVER_ONE_VARIANT = Caption(
    "Gain over the best single variant", "How much better it has done by suiting the variant to the visitor."
)
_COST = Caption(
    "Cost of testing", "How much worse it has done than if everyone had got the best variant: its regret."
)


class Figure(NamedTuple):
    caption: Caption
    value: str
    note: str


def earnings(detail: ExperimentDetail) -> list[Figure]:
    """Returns nothing unless traffic adapts, and the outcomes add up."""
    experiment, report, regret = detail.experiment, detail.report, detail.regret
    if not experiment.definition.policy.kind.learns or earns_nothing_because(experiment) or not report.trials:
        return []
    metric, is_lower = experiment.metric, experiment.metric.direction == "lower"
    unit = ("cases" if is_lower else "conversions") if metric.is_share else f"of “{metric.name}”"
    gained = f"{unit} avoided" if is_lower else unit
    figures = [_gain(_OVER_AN_EVEN_SPLIT, report.gain, gained)]
    if report.personalisation:
        figures.append(_gain(_OVER_ONE_VARIANT, report.personalisation, gained))
    elif regret.at_most is not None:
        likely, even = amount(regret.estimate or 0), amount(regret.even_split or 0)
        note = f"Probably about {likely}. An even split would have cost {even}."
        figures.append(Figure(_COST, f"at most {amount(regret.at_most)} {unit}", note))
    return figures


def total_gains(total: Total) -> list[Figure]:
    """Returns the gain of all experiments, for each range of rewards. Even splits alone have none to show."""
    ranges = sorted(total.gain_by_range, key=lambda each: -each.experiments)
    return [
        _gain(
            _OVER_AN_EVEN_SPLIT,
            each.gain,
            "good outcomes"
            if each.reward_range == (0, 1)
            else "in rewards of " + " to ".join(map(exact, each.reward_range)),
        )
        for each in ranges
        if round(each.gain.estimate or 0, 6)
    ]


def _gain(caption: Caption, gain: Gain, unit: str) -> Figure:
    if gain.estimate is None or gain.interval is None:
        return Figure(caption, NOTHING, gain.reason or "")
    low, high = map(amount, gain.interval)
    return Figure(
        caption, f"{amount(gain.estimate, signed=True)} {unit}", f"From {low} to {high}, with 95% confidence."
    )
