"""What a report says of an experiment's features, and of what they have earned."""

from typing import Annotated

import numpy as np
from msgspec import Struct

from whicharm.learners.context.describing import FeatureGroup
from whicharm.model.validation import means
from whicharm.reports.gain import Gain
from whicharm.reports.metric_results import MetricResults

# A feature is said to matter from this chance on.
CLEARLY = 0.95
PROBABLY = 0.5
_GROUPS_IN_WORDS = 6


class FeatureReport(Struct):
    name: str
    matters: Annotated[
        float | None, means("The chance that it changes the winner; null until that can be told.")
    ]
    groups: Annotated[list[FeatureGroup], means("Values with no clear best variant are left out.")]
    message: str

    def matters_at(self, chance: float) -> bool:
        return (self.matters or 0) >= chance


def feature_mistakes(main: MetricResults) -> dict[str, str]:
    """Returns a message, by feature name, for each feature whose values the application sends wrongly."""
    return {
        name: main.fitted_model.mistakes[name].in_words(name)
        for name in main.experiment.definition.features
        if main.fitted_model and name in main.fitted_model.mistakes
    }


def describe_features(main: MetricResults) -> list[FeatureReport]:
    features, model = main.experiment.definition.features, main.model
    # A variant that is disabled or untried suits nobody, whatever its prior allows.
    is_tried = main.roster.enabled & main.totals.counts.trials.any(0)
    if model is None or not (among := np.flatnonzero(is_tried[: model.variants]).tolist()):
        return [FeatureReport(name, None, [], "It is too early to tell.") for name in features]
    mistakes = feature_mistakes(main)
    return [
        FeatureReport(each.name, None, [], mistakes[each.name])
        if each.name in mistakes
        else FeatureReport(each.name, each.matters, each.groups, _in_words(each.matters, each.groups))
        for each in model.findings(features, main.roster.names, among)
    ]


def _in_words(matters: float, groups: list[FeatureGroup]) -> str:
    by_variant: dict[str, list[str]] = {}
    for group in groups:
        by_variant.setdefault(group.variant, []).append(group.values)
    if matters < PROBABLY:
        return "There is no sign that it changes which variant is best."
    suits = "; ".join(f"“{variant}” suits {_listed(values)}" for variant, values in by_variant.items())
    verb = "matters" if matters >= CLEARLY else "probably matters"
    return f"It {verb}: {suits or 'who gets what is not clear yet'}."


def _listed(values: list[str]) -> str:
    return ", ".join(values[:_GROUPS_IN_WORDS]) + " and more" * (len(values) > _GROUPS_IN_WORDS)


def describe_personalisation(main: MetricResults) -> Gain:
    ledger, span = main.ledger, main.metric.span
    if not ledger.has_enough_rewards():
        return Gain(None, None, "Too few trials and rewards have matured.")
    if (result := ledger.personalisation.result(ledger.test.judged_trials)) is None:
        return Gain(
            None, None, "No variant has been on offer in every trial, with `features` from the first."
        )
    return Gain(result.estimate * span, (result.low * span, result.high * span), None)
