"""The sentences that go with an experiment's instruction and tables."""

from whicharm.plain.earnings import earnings
from whicharm.reports.features import telling_features
from whicharm.reports.reader import ExperimentDetail

_KINDS_IN_WORDS = 4


def is_caught(detail: ExperimentDetail, name: str) -> bool:
    """Returns whether a guardrail has shown that the variant does harm."""
    return name in detail.holds and detail.holds[name].cause == "caught"


def warnings(detail: ExperimentDetail) -> list[str]:
    """Returns what a reader must know beside the advice: failed checks, and overruled guardrails."""
    experiment, advice = detail.experiment, detail.advice
    found = [check.message for check in detail.report.health if not check.ok]
    if experiment.definition.state in ("running", "paused") and advice.action != "none":
        found += [
            f"“{title}” is enabled, though {detail.holds[variant.name].words}."
            for variant, title in zip(experiment.roster.variants, experiment.roster.titles, strict=True)
            if variant.enabled and is_caught(detail, variant.name)
            if variant.name != detail.report.verdict.leader
            or detail.holds[variant.name].words not in advice.grounds
        ]
    return [each for each in found if each not in advice.grounds]


def worth_of_running(detail: ExperimentDetail) -> str:
    """Where no one variant is the answer, returns a sentence on what running on has gained so far, or ""."""
    if (
        detail.advice.action != "keep_running"
        or not detail.report.gain.interval
        or not (figures := earnings(detail))
    ):
        return ""
    return f"{figures[0].caption.text} so far: {figures[0].value}. {figures[0].note}"


def suited_visitors(detail: ExperimentDetail) -> dict[str, list[str]]:
    """Returns the commonest kinds of visitor that each variant clearly suits best, by the variant's name."""
    kinds: dict[str, list[str]] = {}
    for who, variant in detail.suited:
        kinds.setdefault(variant, []).append(who)
    return {
        name: own[:_KINDS_IN_WORDS]
        + [f"and {len(own) - _KINDS_IN_WORDS} rarer kinds"] * (len(own) > _KINDS_IN_WORDS)
        for name, own in kinds.items()
    }


def feature_notes(detail: ExperimentDetail) -> list[str]:
    """Returns sentences on the features that `suited_visitors` leaves out."""
    features, definition = detail.report.features, detail.experiment.definition
    telling = [each.name for each in telling_features(features)]
    groups = {
        "These matter too, and are taken at their average here": telling[2:],
        "No sign so far that these change which variant is best": [
            each.name for each in features if each.name not in telling
        ],
    }
    notes = [f"{words}: “{'”, “'.join(names)}”." for words, names in groups.items() if names]
    if telling and not detail.suited:
        notes.insert(0, f"“{telling[0]}” seems to matter, but it is not clear yet which variant suits whom.")
    if definition.state == "running" and definition.policy.kind.learns:
        return ["Each visitor gets the variant that suits their features.", *notes]
    return ["Features do not decide who gets what at present.", *notes]
