"""Each variant's trials at points ever further apart: a few hundred rows, however long the experiment."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection, select

from whicharm.history import bulk, records, totals
from whicharm.history.tables import curve
from whicharm.model.experiment import Experiment
from whicharm.policies import Floats

_POINTS = [int(point) for point in np.unique(np.ceil(1.08 ** np.arange(400)))]


class Curve(NamedTuple):
    at_ms: list[int]
    variant_trials: Floats  # by point, then variant


def extend(connection: Connection, experiment: Experiment, before: int, added: Sequence[bulk.Values]) -> None:
    """Adds the points that these new trials pass. The totals must not hold them yet."""
    passed = _POINTS[bisect_right(_POINTS, before) : bisect_right(_POINTS, before + len(added))]
    if not passed:
        return
    start = totals.read(connection, experiment).counts.trials.sum(0)
    variants = np.array([trial[3] for trial in added])
    rows = []
    for point in passed:
        counts = start + np.bincount(variants[: point - before], minlength=len(start))
        rows.append((experiment.id, point, added[point - before - 1][1], counts.astype("<f8").tobytes()))
    bulk.insert_or_skip(connection, curve, rows)


def to_date(connection: Connection, experiment: Experiment) -> Curve:
    """The stored points, and the latest trial as the last."""
    now, own = (
        totals.read(connection, experiment).counts.trials.sum(0),
        curve.c.experiment_id == experiment.id,
    )
    rows = connection.execute(
        select(curve).where(own, curve.c.trials < int(now.sum())).order_by(curve.c.trials)
    ).all()
    variant_trials = np.zeros((len(rows), len(now)))
    for counts, row in zip(variant_trials, rows, strict=True):
        stored = np.frombuffer(row.variant_trials, "<f8")
        counts[: len(stored)] = stored
    return Curve(
        [*(row.at_ms for row in rows), records.last_time(connection, experiment)],
        np.vstack([variant_trials, now]),
    )
