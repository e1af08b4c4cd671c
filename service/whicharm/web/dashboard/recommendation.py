"""Recommends what to do next, in one sentence. Only the verdict names a winner, never `probability_best`."""

from typing import Literal, NamedTuple

from whicharm.model.experiment import Experiment
from whicharm.reports.report import Report


class Recommendation(NamedTuple):
    sentence: str
    tone: Literal["", "good", "warn"] = ""


def recommend(experiment: Experiment, report: Report) -> Recommendation:
    definition, verdict = experiment.definition, report.verdict
    served = definition.variants[experiment.default].name
    if definition.state in ("concluded", "archived"):
        if served == verdict.winner:
            return Recommendation(f"Done: everyone gets “{served}”, the proven winner.", "good")
        if verdict.winner is not None:
            sentence = f"Everyone gets “{served}”, although the test proved “{verdict.winner}” better."
            return Recommendation(sentence, "warn")
        return Recommendation(f"Done: everyone gets “{served}”, which the test did not prove best.")
    if failed := next((check for check in report.health if not check.ok and check.check in _DOUBTS), None):
        doubt = _DOUBTS[failed.check]
        return Recommendation(f"Have the set-up checked before you trust these results: {doubt}.", "warn")
    if verdict.winner is not None and _favourites(report) - {verdict.winner}:
        return Recommendation(
            f"“{verdict.winner}” is the proven winner overall, but a segment favours another variant,"
            " so leaving it running may earn more than concluding.",
            "good",
        )
    if verdict.winner is not None:
        return Recommendation(f"“{verdict.winner}” is the proven winner, so you can conclude on it.", "good")
    if definition.state == "paused":
        return Recommendation(f"Paused: everyone gets “{served}” until you resume or conclude.")
    if not report.trials:
        return Recommendation("Nothing to do yet: no visitor has arrived.")
    if definition.half_life_seconds:
        return Recommendation("Leave it running: traffic follows whichever variant is doing best lately.")
    if verdict.leader is None:
        return Recommendation("Keep it running: it is too early to tell.")
    return Recommendation(f"Keep it running: “{verdict.leader}” is ahead, but not proven better.")


def _favourites(report: Report) -> set[str]:
    """Returns the variants that get most of some segment's traffic."""
    return {arm.name for segment in report.segments for arm in segment.variants if arm.allocation > 0.5}


# The health checks that put the verdict in doubt, each in plain words.
_DOUBTS = {
    "allocation_match": "the traffic does not match the log",
    "late_rewards": "many rewards come too late to count",
    "duplicate_rewards": "many visitors seem to share one decision",
    "no_rewards": "no reward has arrived",
}
