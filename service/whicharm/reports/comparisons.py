"""What a report says of how one variant compares with another."""

from typing import Annotated

from msgspec import Struct

from whicharm.inference.lift import Figure, LiftInterval, figures
from whicharm.model.validation import means
from whicharm.reports.metric_results import MetricResults

VarianceRemoved = Annotated[
    float | None, means("The share of the noise that the attributes took out of the comparisons, if any.")
]


class Comparison(Struct):
    variant: str
    versus: str
    difference: Annotated[float | None, means("The `rate` of `variant` less that of `versus`.")]
    interval: Annotated[tuple[float, float] | None, means("At 95%, however often it is read.")]
    beats: Annotated[bool, means("Whether `variant` is proven better, in the metric's direction.")]
    lift: Annotated[float | None, means("The difference over the rate of `versus`, if that is positive.")]
    lift_interval: LiftInterval


def lifts_over_control(results: MetricResults, segment: int | None = None) -> list[Figure]:
    """Returns each slot's lift. The control has none."""
    control = results.roster.control
    lifts = figures(results.lifts_over(control, segment).lift)
    lifts[control] = None, None
    return lifts


def comparisons(results: MetricResults, leader: int) -> list[Comparison]:
    """Compares each variant with the control and with the leader, on one metric."""
    names, beats, compared = results.roster.names, results.test.beats, []
    for versus in dict.fromkeys((results.roster.control, leader)):
        lifts = results.lifts_over(versus)
        pairs = enumerate(zip(figures(lifts.difference), figures(lifts.lift), strict=True))
        compared += [
            Comparison(names[slot], names[versus], *difference, bool(beats[slot, versus]), *lift)
            for slot, (difference, lift) in pairs
            if slot != versus
        ]
    return compared
