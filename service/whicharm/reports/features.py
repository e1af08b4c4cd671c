"""What a report says of an experiment with features.

Its variants were served to different visitors, so their own trials do not compare. Rates come from the
context model, or from the sequential test's inverse-probability sums.
"""

from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Struct

from whicharm.history import contexts
from whicharm.learners.context import Model
from whicharm.learners.context.fitted_model import FittedModel
from whicharm.model.validation import means
from whicharm.policies import Bools, Floats
from whicharm.reports.evidence import MetricEvidence
from whicharm.reports.gain import Gain
from whicharm.stats.beta import Beta

# A feature is said to matter from this chance on.
CLEARLY = 0.95
PROBABLY = 0.5
_GROUPS_IN_WORDS = 6


class FeatureGroup(Struct):
    values: Annotated[str, means("A value, or a range of them, in words.")]
    variant: Annotated[str, means("The one that suits them best.")]
    share: Annotated[float, means("Of the trials.")]


class FeatureReport(Struct):
    name: str
    matters: Annotated[
        float | None, means("The chance that it changes the winner; null until that can be told.")
    ]
    groups: Annotated[list[FeatureGroup], means("Values with no clear best variant are left out.")]
    message: str

    def matters_at(self, chance: float) -> bool:
        return (self.matters or 0) >= chance


class ContextEvidence(MetricEvidence):
    @cached_property
    def _fitted_model(self) -> FittedModel | None:
        return None if self.metric.position else contexts.read_model(self._connection, self.experiment)

    @cached_property
    def _model(self) -> Model | None:
        return self._fitted_model.model_for(self.experiment) if self._fitted_model else None

    @cached_property
    def _rates(self) -> tuple[Floats, Floats]:
        """Each variant's rate and its variance; NaN where they are not known yet."""
        if self._model is None:
            return self.test.pairs.own_rates()
        rates, variances = np.full((2, len(self.experiment.roster)), np.nan)
        known = slice(len(self._model.rates))
        rates[known], variances[known] = self._model.rates, self._model.rate_variances
        return rates, variances

    @cached_property
    def posterior(self) -> Beta:
        return _matching_beta(*self._rates)

    @property
    def has_rate(self) -> Bools:
        return super().has_rate & ~np.isnan(self._rates[0])

    @property
    def has_rewards(self) -> bool:
        return super().has_rewards and bool(self.has_rate.any())

    def posterior_of_first(self, trials: int) -> Beta:
        return _matching_beta(*self.test.pairs.own_rates())

    def next_allocation(self, segment: int) -> Floats:
        """Returns the mean over the latest visitors."""
        enabled, fitted = self.experiment.roster.enabled, self._fitted_model
        if not self.experiment.definition.policy.kind.learns:
            return super().next_allocation(segment)
        shares = np.zeros(len(enabled))
        if fitted and self._model:
            shares[: len(fitted.shares)] = fitted.shares
        served = enabled * np.where(shares > 0, shares, 1 / enabled.sum())
        return np.asarray(served / served.sum())

    @cached_property
    def mistakes(self) -> dict[str, str]:
        """What is wrong with the way that a feature is sent, by the features for which something is."""
        found = self._fitted_model.mistakes if self._fitted_model else {}
        return {
            name: found[name].in_words(name) for name in self.experiment.definition.features if name in found
        }

    @cached_property
    def features(self) -> list[FeatureReport]:
        features, names = self.experiment.definition.features, self.experiment.roster.names
        # A variant that is disabled or untried suits nobody, whatever its prior allows.
        is_tried = self.experiment.roster.enabled & self.totals.counts.trials.any(0)
        among = np.flatnonzero(is_tried[: self._model.variants]).tolist() if self._model else []
        if self._model is None or not among:
            return [FeatureReport(name, None, [], "It is too early to tell.") for name in features]
        reports = []
        for name, finding in zip(features, self._model.findings(among), strict=True):
            groups = [
                FeatureGroup(each.values, names[each.variant], float(each.share)) for each in finding.groups
            ]
            reports.append(
                FeatureReport(name, None, [], self.mistakes[name])
                if name in self.mistakes
                else FeatureReport(name, float(finding.matters), groups, _in_words(finding.matters, groups))
            )
        return reports


def _matching_beta(rates: Floats, variances: Floats) -> Beta:
    """Returns the Beta with these means and variances, or a flat one where they are NaN."""
    means = np.clip(np.nan_to_num(rates, nan=0.5), 1e-6, 1 - 1e-6)
    trials = np.where(variances > 0, means * (1 - means) / np.where(variances > 0, variances, 1), 0)
    return Beta(means, 1 - means).times(np.clip(trials, 2, 1e12))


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


def describe_personalisation(main: ContextEvidence) -> Gain:
    test, span = main.test, main.metric.span
    if not test.judged_trials or not test.gain_has_rewards():
        return Gain(None, None, "Too few trials and rewards have matured.")
    if (result := test.personalisation.result(test.judged_trials)) is None:
        return Gain(
            None, None, "No variant has been on offer in every trial, with `features` from the first."
        )
    return Gain(result.estimate * span, (result.low * span, result.high * span), None)
