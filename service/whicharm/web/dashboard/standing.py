"""Sentences and warnings about a variant's results, for the pages that ask to confirm an action."""

from typing import NamedTuple

from whicharm.plain.findings import is_caught, suited_visitors
from whicharm.reports.reader import ExperimentDetail


class Standing(NamedTuple):
    """A sentence on how a variant has done, and whether it warns against serving that variant to everyone."""

    words: str
    is_warning: bool


def standings(detail: ExperimentDetail) -> dict[str, Standing]:
    """Returns each enabled variant's Standing: the leader first, then by the chance of being best."""
    report = detail.report
    ranked = sorted(
        report.variants, key=lambda each: (each.name != report.verdict.leader, -(each.probability_best or 0))
    )
    return {variant.name: _standing(detail, variant.name) for variant in ranked if variant.enabled}


def preselected(detail: ExperimentDetail) -> str | None:
    """Returns the variant to preselect in the form for concluding, or None if it would carry a warning."""
    name = detail.experiment.definition.winner or detail.advice.variant or detail.choice
    return None if _standing(detail, name).is_warning else name


def _standing(detail: ExperimentDetail, name: str) -> Standing:
    standing = _overall(detail, name)
    losers = [
        f"“{detail.experiment.roster.title_of(other)}” is better where {kinds[0]}."
        for other, kinds in suited_visitors(detail).items()
        if other != name
    ]
    if losers:
        return Standing(" ".join([standing.words, "Some visitors would lose:", *losers]), True)
    if detail.advice.action == "keep_running":
        return Standing(f"{standing.words} No one variant is best for everyone and for good.", True)
    return standing


def _overall(detail: ExperimentDetail, name: str) -> Standing:
    experiment, report, holds = detail.experiment, detail.report, detail.holds
    verdict, title = report.verdict, experiment.roster.title_of
    if name in holds and (name in verdict.contenders or is_caught(detail, name)):
        return Standing(holds[name].sentence, True)
    if verdict.winner and verdict.winner in holds and name not in verdict.contenders:
        words = f"“{title(verdict.winner)}” did better, but may not be shipped."
        return Standing(f"{words} {holds[name].sentence}" if name in holds else words, name in holds)
    if name not in verdict.contenders:
        better_one = f"“{title(verdict.winner)}”" if verdict.winner else "another variant"
        return Standing(f"It is proven worse than {better_one}.", True)
    # The verdict is among the enabled variants, so whatever beats a contender is disabled.
    better = (pair.variant for pair in verdict.comparisons if pair.versus == name and pair.beats)
    if experiment.is_lasting and (rivals := [each for each in better if not is_caught(detail, each)]):
        return Standing(f"It is proven worse than “{title(rivals[0])}”, which is disabled.", True)
    if name == verdict.winner:
        if any(check.is_serious for check in report.health):
            return Standing("It did best, but a failed check puts that in doubt.", True)
        is_qualified = detail.advice.action in ("keep_running", "wait")
        return Standing("It is the best on average." if is_qualified else "It is the proven winner.", False)
    if name == detail.advice.variant:
        return Standing("It is not proven best, but you can expect to lose very little by it.", False)
    if verdict.leader and verdict.leader != name:
        return Standing(f"It is not proven best, and “{title(verdict.leader)}” is ahead of it.", False)
    is_ahead = name == verdict.leader and int(experiment.roster.enabled.sum()) > 1
    return Standing(f"It is {'ahead, but ' * is_ahead}not proven best.", False)


def switch_warnings(detail: ExperimentDetail, name: str, enabled: bool) -> list[str]:
    """Returns the warnings, if any, about enabling or disabling the variant `name`."""
    experiment, definition, warnings = detail.experiment, detail.experiment.definition, []
    left = [each.name for each in definition.variants if (enabled if each.name == name else each.enabled)]
    if not left:
        return []  # the change will be refused
    if enabled and is_caught(detail, name):
        warnings.append(f"{detail.holds[name].sentence.removesuffix('.')}, and will not disable it again.")
    if not enabled and name == detail.report.verdict.winner and name not in detail.holds:
        warnings.append("It is the proven winner.")
    control = definition.control_among(left)
    title = experiment.roster.title_of(control)
    is_new_control = control != experiment.variants[experiment.control].name
    if definition.winner is None and (len(left) == 1 or (is_new_control and definition.state == "paused")):
        warnings.append(f"Everyone will get “{title}”.")
    elif is_new_control:
        warnings.append(f"“{title}” will be the control, which the others are compared with.")
    else:
        return warnings
    return [*warnings, *([] if enabled else [_standing(detail, control).words])]
