"""Each segment's trials of each variant, at points ever further apart: a few hundred rows at most."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection, select

from whicharm.analysis.arrays import Packed
from whicharm.history import bulk, records, totals
from whicharm.history.tables import curve
from whicharm.model.experiment import Experiment
from whicharm.policies import Floats

_POINTS = [int(point) for point in np.unique(np.ceil(1.08 ** np.arange(400)))]


class Curve(NamedTuple):
    at_ms: list[int]
    served: Floats  # by point, segment and variant


def extend(connection: Connection, experiment: Experiment, before: int, added: Sequence[bulk.Values]) -> None:
    """Adds the points that these new trials pass. The totals must not hold them yet."""
    passed = _POINTS[bisect_right(_POINTS, before) : bisect_right(_POINTS, before + len(added))]
    if not passed:
        return
    start = totals.read(connection, experiment).counts.trials
    cells = np.array([trial[4] * start.shape[1] + trial[3] for trial in added])
    rows = []
    for point in passed:
        served = start + np.bincount(cells[: point - before], minlength=start.size).reshape(start.shape)
        at_ms = added[point - before - 1][1]
        rows.append((experiment.id, point, at_ms, Packed.of(served).to_bytes()))
    bulk.insert_or_skip(connection, curve, rows)


def to_date(connection: Connection, experiment: Experiment) -> Curve:
    """The stored points, and the latest trial as the last."""
    now = totals.read(connection, experiment).counts.trials
    earlier = select(curve).where(curve.c.experiment_id == experiment.id, curve.c.trials < int(now.sum()))
    rows = connection.execute(earlier.order_by(curve.c.trials)).all()
    stored = [Packed.from_bytes(row.served).unpack(*now.shape) for row in rows]
    return Curve(
        [*(row.at_ms for row in rows), records.last_time(connection, experiment)], np.array([*stored, now])
    )
