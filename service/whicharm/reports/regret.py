"""An experiment's regret, from its rollups alone."""

from typing import Annotated

import numpy as np
from msgspec import Struct

from whicharm.history import totals
from whicharm.history.database import Connection
from whicharm.history.totals import Totals
from whicharm.learners.rates import regret as regrets
from whicharm.learners.rates.evidence import Allocator
from whicharm.model.experiment import Experiment
from whicharm.model.validation import means
from whicharm.stats.cohorts import Cohorts


class VariantRegret(Struct):
    name: str
    gap: float | None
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
    curve: list[RegretPoint]
    reason: Annotated[str | None, means("Why there are no figures.")] = None


def describe_regret(
    connection: Connection, experiment: Experiment, stored: Totals, cohorts: Cohorts, allocator: Allocator
) -> Regret:
    names, span = experiment.roster.names, experiment.metric.span
    served = stored.counts.trials
    trials = [int(count) for count in served.sum(0)]
    if reason := _unknown_because(experiment, sum(trials)):
        unknown = [VariantRegret(name, None, count, None) for name, count in zip(names, trials, strict=True)]
        return Regret(None, None, None, unknown, [], reason)
    by_offer = cohorts.sums.trials.sum(0).round()
    # Seeded, so that the same history gives the same figures.
    rescaled = regrets.regret(allocator.beliefs(), by_offer, np.random.default_rng(0))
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
            for point in totals.read_curve(connection, experiment).served
        ],
    )


def _unknown_because(experiment: Experiment, trials: int) -> str | None:
    if experiment.is_duel:
        return "A duel has preferences, and earns no reward."
    if experiment.definition.features:
        return "With `features` the best variant differs by visitor. See `personalisation` and `gain`."
    if experiment.half_life_ms is not None:
        return "It is measured against a best variant, and `half_life_seconds` says that none lasts."
    return None if trials else "No trials yet."
