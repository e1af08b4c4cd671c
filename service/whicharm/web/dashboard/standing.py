"""What the evidence says of giving everyone one variant, for the pages that confirm that."""

from typing import NamedTuple

from whicharm.reports.report import Report


class Standing(NamedTuple):
    words: str
    is_warning: bool


def standings(report: Report) -> dict[str, Standing]:
    """Returns each enabled variant's, with the leader first and then by its chance of being best."""
    ranked = sorted(
        report.variants, key=lambda each: (each.name != report.verdict.leader, -(each.probability_best or 0))
    )
    return {variant.name: _standing(report, variant.name) for variant in ranked if variant.enabled}


def _standing(report: Report, name: str) -> Standing:
    verdict, advice = report.verdict, report.recommendation
    if harmed := [metric.name for metric in report.metrics if name in (metric.harmed or ())]:
        return Standing(f"A guardrail has shown that it harms {harmed[0]}.", True)
    if name not in verdict.contenders:
        return Standing(
            f"The test has shown it to be worse than “{verdict.winner}”."
            if verdict.winner
            else "The test has shown it to be worse than another variant.",
            True,
        )
    if name == verdict.winner:
        if any(check.is_serious for check in report.health):
            return Standing("It has beaten the others, but a failed health check puts that in doubt.", True)
        return Standing("It is the proven winner.", False)
    if name == advice.variant:
        return Standing("It is not proven best, but it is safe to ship.", False)
    if verdict.leader not in (name, None):
        return Standing(f"It is not proven best, and “{verdict.leader}” is ahead of it.", False)
    return Standing(f"It is {'ahead, but ' * (name == verdict.leader)}not proven best.", False)
