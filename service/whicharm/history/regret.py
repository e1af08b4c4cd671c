"""An experiment's regret, from its rollups alone."""

import numpy as np
from msgspec import Struct
from sqlalchemy import Connection

from whicharm.analysis import regret as regrets
from whicharm.history import curve, ledgers, totals
from whicharm.history.variants import defined, described
from whicharm.model.experiment import Experiment


class VariantRegret(Struct):
    name: str
    gap: float | None
    trials: int
    regret: float | None


class RegretPoint(Struct):
    trials: int
    regret: float


class Regret(Struct):
    estimate: float | None
    at_most: float | None
    even_split: float | None
    variants: list[VariantRegret]
    curve: list[RegretPoint]


def regret(connection: Connection, experiment: Experiment) -> Regret:
    stored = totals.read(connection, experiment)
    trials = stored.counts.trials.sum(0)
    evidence = described(experiment, stored)
    variants = experiment.definition.variants
    if not evidence.trials.any():
        return Regret(None, None, None, [VariantRegret(each.name, None, 0, None) for each in variants], [])
    points = curve.to_date(connection, experiment).variant_trials
    corrections = ledgers.read(connection, experiment).drift_corrections()
    # Seeded, so that the same history gives the same figures.
    found, span = (
        regrets.regret(evidence, points, np.random.default_rng(0), corrections, trials),
        experiment.span,
    )
    return Regret(
        estimate=float(found.estimate * span),
        at_most=float(found.at_most * span),
        even_split=float(found.even_split * span),
        variants=[
            VariantRegret(each.name, defined(gap * span), int(served), defined(lost * span))
            for each, gap, served, lost in zip(variants, found.gaps, trials, found.by_variant, strict=True)
        ],
        curve=[
            RegretPoint(int(point.sum()), float(lost * span))
            for point, lost in zip(points, found.curve, strict=True)
        ],
    )
