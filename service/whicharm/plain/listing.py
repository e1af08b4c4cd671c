"""Which variants, pairs and breakdowns are listed, and in what order."""

from whicharm.inference.group_table import Breakdown
from whicharm.reports.duels import Preference
from whicharm.reports.features import telling_features
from whicharm.reports.reader import ExperimentDetail
from whicharm.reports.variants import VariantReport

MOST_ROWS = 20
# Up to so many fit on a phone's first screen, so none needs to be moved up.
_FEW = 3


def ranked(detail: ExperimentDetail) -> list[VariantReport]:
    """Returns the control, then the variant that is served to all or ahead, then the rest, the best first."""
    experiment, report = detail.experiment, detail.report
    control = experiment.roster.names[experiment.roster.control]

    def rank(variant: VariantReport) -> tuple[float, ...]:
        firsts = control, experiment.definition.winner, report.verdict.leader
        merit = experiment.metric.sign * (variant.rate or 0)
        return *(variant.name != name for name in firsts), not variant.enabled, variant.rate is None, -merit

    return sorted(report.variants, key=rank)


def listed(detail: ExperimentDetail, most: int | None) -> list[str]:
    """Returns the names of the top variants. A short list keeps to the definition's order where it can."""
    names = [variant.name for variant in ranked(detail)]
    if len(names) > MOST_ROWS:
        return names[:most]
    firsts = names[: 1 if len(names) <= _FEW else 2]
    kept = set(names[:most]) - set(firsts)
    return firsts + [name for name in detail.experiment.roster.names if name in kept]


def other_pairs(detail: ExperimentDetail) -> list[Preference]:
    """Returns a duel's pairs that are without the control, those with the most answers first."""
    roster = detail.experiment.roster
    control = roster.names[roster.control]
    pairs = (
        pair
        for pair in detail.report.preferences
        if pair.is_ahead and control not in (pair.variant, pair.rival)
    )
    return sorted(pairs, key=lambda pair: -pair.answers)


def breakdowns(detail: ExperimentDetail) -> list[Breakdown]:
    """Returns the breakdowns, those that differ first.

    One that cannot yet see a feature's effect is left out, as it would seem to deny what the model has found.
    """
    telling = {feature.name for feature in telling_features(detail.report.features)}
    kept = (each for each in detail.report.breakdowns if each.differs or each.name not in telling)
    return sorted(kept, key=lambda each: not each.differs)
