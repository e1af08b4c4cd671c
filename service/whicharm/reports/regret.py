"""An experiment's regret, from its rollups alone."""

from typing import Annotated

import numpy as np
from msgspec import Struct

from whicharm.history import totals
from whicharm.learners.rates.learner import RatesLearner
from whicharm.learners.rates.regret import estimate_regret
from whicharm.model.validation import means
from whicharm.reports.metric_results import MetricResults


class VariantRegret(Struct):
    name: str
    gap: Annotated[float | None, means("What each of its trials lost against the best variant.")]
    trials: int
    regret: float | None


class RegretPoint(Struct):
    trials: int
    regret: float


class Regret(Struct):
    estimate: Annotated[float | None, means("The posterior mean, which runs high when variants are alike.")]
    at_most: Annotated[float | None, means("The 97.5% quantile; the figure to quote.")]
    even_split: Annotated[float | None, means("The regret had the same trials been split evenly.")]
    variants: list[VariantRegret]
    curve: Annotated[list[RegretPoint], means("The estimate, as the trials grew.")]
    reason: Annotated[str | None, means("Why there are no figures.")] = None


def describe_regret(main: MetricResults) -> Regret:
    names, served = main.roster.names, main.totals.counts.trials
    trials = [int(count) for count in served.sum(0)]
    if reason := main.learner_type.no_regret_because or _unknown_because(main):
        unknown = [VariantRegret(name, None, count, None) for name, count in zip(names, trials, strict=True)]
        return Regret(None, None, None, unknown, [], reason)
    assert isinstance(main.learner, RatesLearner)
    # Under a mean, a variant with trials may yet have no rate to compare.
    by_offer = main.cohorts.sums.trials.sum(0).round() * main.estimate.has_rate
    span = float(main.learner.scale.span)
    # Seeded, so that the same history gives the same figures.
    rescaled = estimate_regret(main.learner.beliefs(), by_offer, np.random.default_rng(0))
    gaps = rescaled.gaps * span
    return Regret(
        estimate=rescaled.estimate * span,
        at_most=rescaled.at_most * span,
        even_split=rescaled.even_split * span,
        variants=[
            VariantRegret(name, lost / count if count else None, count, lost)
            for name, count, lost in zip(names, trials, (gaps * served).sum(0).tolist(), strict=True)
        ],
        curve=[
            RegretPoint(int(point.sum()), float(np.vdot(gaps, point)))
            for point in totals.read_curve(main.connection, main.experiment).served
        ],
    )


def _unknown_because(main: MetricResults) -> str | None:
    if main.experiment.half_life_ms is not None:
        return "It is measured against a best variant, and `half_life_seconds` says that none lasts."
    if main.totals.retired.trials:
        return "It is measured against a best variant among all, and some have retired."
    if not main.totals.counts.trials.any():
        return "No visitors yet."
    return None if main.estimate.has_leader else "No two visitors have differed in their reward yet."
