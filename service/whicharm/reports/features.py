"""What a report says of an experiment's features, and of what they have earned."""

from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Struct

from whicharm.learners.context.describing import FeatureGroup
from whicharm.model.validation import means
from whicharm.reports.gain import Gain, earns_nothing_because
from whicharm.reports.metric_results import MetricResults

# A feature is said to matter from this chance on.
CLEARLY = 0.95
PROBABLY = 0.5
_GROUPS_IN_WORDS = 6

Certainty = Literal["clearly", "probably", "unknown"]
# What it takes to say that visitors lose: (a margin in log odds, the chance of a loss above it). A margin of
# 0.1 is about 10% of a low rate. Without one, visitors for whom the variants are equal stay in doubt forever.
_LOSSES: dict[Certainty, tuple[float, float]] = {"clearly": (0.02, 0.99), "probably": (0.1, 0.65)}


class FeatureReport(Struct):
    name: str
    matters: Annotated[
        float | None, means("The chance that it changes the winner; null until that can be told.")
    ]
    groups: Annotated[list[FeatureGroup], means("Values with no clear best variant are left out.")]
    message: str

    def matters_at(self, chance: float) -> bool:
        return (self.matters or 0) >= chance


class Losers(NamedTuple):
    """A kind of visitor that is worse off under some variant. If `unknown`, only `feature` is set."""

    certainty: Certainty
    feature: str
    values: str = ""  # in words, such as "phone" or "under 20"
    better: str = ""  # the variant that suits them better


class Suited(NamedTuple):
    """A kind of visitor, and the variant that is clearly best for it."""

    who: str  # a clause, such as: “device” is phone
    variant: str


def who_would_lose(main: MetricResults, variant: int) -> Losers | None:
    """Returns who would be worse off under that slot than under another enabled one, or None if nobody."""
    features, model = main.experiment.definition.features, main.model
    rivals = [slot for slot in _tried(main) if slot != variant]
    if not features or not rivals:
        return None
    if model is None or max(variant, *rivals) >= model.variants:
        return Losers("unknown", features[0])
    for certainty, (margin, chance) in _LOSSES.items():
        loss = model.likeliest_loss(features, main.roster.names, variant, rivals, margin)
        if loss and loss.chance >= chance:
            return Losers(certainty, loss.feature, loss.group.values, loss.group.variant)
    return None


def _tried(main: MetricResults) -> list[int]:
    """Returns the enabled slots that have trials. The others suit nobody, whatever their prior allows."""
    return np.flatnonzero(main.roster.enabled & main.totals.counts.trials.any(0)).tolist()


def telling_features(features: list[FeatureReport]) -> list[FeatureReport]:
    """Returns those that probably change the winner, the likeliest first."""
    return sorted(
        (each for each in features if each.matters_at(PROBABLY)), key=lambda each: -(each.matters or 0)
    )


def who_suits_whom(main: MetricResults, features: list[FeatureReport]) -> list[Suited]:
    """Returns kinds of visitor that do not overlap, by the two most telling features, the commonest first.

    Each feature's own groups would contradict the other's for a visitor who is in both.
    """
    telling, model = telling_features(features)[:2], main.model
    if model is None or len(telling) < 2:
        alone = [(each.name, group) for each in telling for group in each.groups]
        alone.sort(key=lambda pair: -pair[1].share)
        return [Suited(f"“{name}” is {group.values}", group.variant) for name, group in alone]
    # With the one of fewer levels outermost, there are fewer groups.
    first, second = sorted(
        map(features.index, telling), key=lambda at: len(model.encoder.features[at].shares)
    )
    among = [slot for slot in _tried(main) if slot < model.variants]
    suited = []
    for group in sorted(
        model.joint_groups((first, second), main.roster.names, among), key=lambda each: -each.share
    ):
        clauses = ((features[first].name, group.first), (features[second].name, group.second))
        suited.append(
            Suited(" and ".join(f"“{name}” is {own}" for name, own in clauses if own), group.variant)
        )
    return suited


def feature_mistakes(main: MetricResults) -> dict[str, str]:
    """Returns a message, by feature name, for each feature whose values the application sends wrongly."""
    return {
        name: main.fitted_model.mistakes[name].in_words(name)
        for name in main.experiment.definition.features
        if main.fitted_model and name in main.fitted_model.mistakes
    }


def describe_features(main: MetricResults) -> list[FeatureReport]:
    features, model = main.experiment.definition.features, main.model
    if model is None or not (among := [slot for slot in _tried(main) if slot < model.variants]):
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
    ledger = main.ledger
    if reason := earns_nothing_because(main.experiment):
        return Gain(None, None, reason)
    if not ledger.has_enough_rewards(main.totals.extremes):
        return Gain(None, None, "Too few visitors have had their time.")
    if (result := ledger.personalisation.result(ledger.trials)) is None:
        return Gain(
            None, None, "No variant has been on offer to every visitor, with `features` from the first."
        )
    return Gain(result.estimate, (result.low, result.high), None)
