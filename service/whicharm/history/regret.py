"""An experiment's regret, from its rollups alone."""

import numpy as np
from msgspec import Struct
from sqlalchemy import Connection

from whicharm.analysis import regret as regrets
from whicharm.analysis.shifts import shifts
from whicharm.history import curve, ledgers, totals
from whicharm.history.variants import described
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
    reason: str | None = None


def regret(connection: Connection, experiment: Experiment) -> Regret:
    stored, names, span = totals.read(connection, experiment), list(experiment.positions), experiment.span
    served = stored.counts.trials
    trials = [int(each) for each in served.sum(0)]
    if reason := _unknown_because(experiment, sum(trials)):
        unknown = [VariantRegret(name, None, count, None) for name, count in zip(names, trials, strict=True)]
        return Regret(None, None, None, unknown, [], reason)
    shifted = shifts(ledgers.read(connection, experiment))
    # Seeded, so that the same history gives the same figures.
    found = regrets.regret(described(experiment, stored), served, shifted, np.random.default_rng(0))
    gaps = found.gaps * span
    return Regret(
        estimate=found.estimate * span,
        at_most=found.at_most * span,
        even_split=found.even_split * span,
        variants=[
            VariantRegret(name, lost / count if count else None, count, lost)
            for name, count, lost in zip(names, trials, (gaps * served).sum(0).tolist(), strict=True)
        ],
        curve=[
            RegretPoint(int(point.sum()), float(np.vdot(gaps, point)))
            for point in curve.to_date(connection, experiment).served
        ],
    )


def _unknown_because(experiment: Experiment, trials: int) -> str | None:
    if experiment.half_life_ms is not None:
        return "It is measured against a best variant, and `half_life_seconds` says that none lasts."
    return None if trials else "No trials yet."
