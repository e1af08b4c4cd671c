"""Stores each variant's running totals, and the curve of its trials over the run."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from sqlalchemy import func, select, update

from whicharm.history import bulk
from whicharm.history.database import Connection
from whicharm.history.tables import curve, experiments, totals
from whicharm.history.trials import last_time
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.model.trial import Trial
from whicharm.policies import Floats
from whicharm.stats.sums import Counts, Packed

# The numbers of trials at which the curve has a point. They are ever further apart, so there are few.
_POINTS = [int(point) for point in np.unique(np.ceil(1.08 ** np.arange(400)))]


class Totals(NamedTuple):
    """A metric's running totals. Each array has the shape (segments, variants)."""

    counts: Counts
    late: Floats  # trials whose only reward came late
    expired: Floats  # trials that matured with no reward
    counted_rewards: Floats
    late_rewards: Floats
    capped: Floats  # trials whose reward lies outside the range


class Increment(Struct):
    trials: int = 0
    rewarded: int = 0
    successes: float = 0.0
    squares: float = 0.0
    late: int = 0
    expired: int = 0
    counted_rewards: int = 0
    late_rewards: int = 0
    capped: int = 0


class Increments(defaultdict[tuple[int, int, int, int], Increment]):
    """What a transaction adds to the totals, by experiment id, metric, segment and variant."""

    def __init__(self) -> None:
        super().__init__(Increment)

    def store(self, connection: Connection) -> None:
        bulk.insert_or_add(connection, totals, [(*key, *astuple(amounts)) for key, amounts in self.items()])


class Curve(NamedTuple):
    at_ms: list[int]
    served: Floats  # (points, segments, K): the trials up to each point


def read(connection: Connection, experiment: Experiment, metric: Metric | None = None) -> Totals:
    """Returns the totals of the main metric, or of another."""
    position = (metric or experiment.metric).position
    query = select(totals).filter_by(experiment_id=experiment.id, metric=position)
    arrays = np.zeros((len(Increment.__struct_fields__), *experiment.shape))
    for _, _, stratum, variant, *values in connection.execute(query):
        arrays[:, stratum, variant] = values
    return Totals(Counts(*arrays[: len(Counts._fields)]), *arrays[len(Counts._fields) :])


def rescale(
    connection: Connection, experiment: Experiment, metric: Metric, scale: float, offset: float
) -> None:
    """Restates the totals as if each rescaled reward x had been scale·x + offset."""
    sums = totals.c
    successes = scale * sums.successes + offset * sums.rewarded
    squares = scale**2 * sums.squares + 2 * scale * offset * sums.successes + offset**2 * sums.rewarded
    statement = update(totals).filter_by(experiment_id=experiment.id, metric=metric.position)
    connection.execute(statement.values(successes=successes, squares=squares))


def clear_expired(connection: Connection, experiment_id: int, metric: Metric) -> None:
    statement = update(totals).filter_by(experiment_id=experiment_id, metric=metric.position)
    connection.execute(statement.values(expired=0))


def count_all(connection: Connection, simulated: bool) -> tuple[int, int, int]:
    """Returns how many experiments, trials and counted rewards there are, either simulated or real."""
    chosen = experiments.c.simulated == simulated
    sums = select(func.sum(totals.c.trials), func.sum(totals.c.rewarded)).where(totals.c.metric == 0)
    trials, rewards = connection.execute(sums.where(totals.c.experiment_id == experiments.c.id, chosen)).one()
    count = connection.execute(select(func.count()).where(chosen)).scalar_one()
    return count, int(trials or 0), int(rewards or 0)


def extend_curve(connection: Connection, experiment: Experiment, before: int, added: Sequence[Trial]) -> None:
    """Adds the points that these new trials pass. The totals must not hold them yet."""
    if not (passed := _POINTS[bisect_right(_POINTS, before) : bisect_right(_POINTS, before + len(added))]):
        return
    start, rows = read(connection, experiment).counts.trials, []
    cells = np.array([trial.stratum * start.shape[1] + trial.variant for trial in added])
    for point in passed:
        served = start + np.bincount(cells[: point - before], minlength=start.size).reshape(start.shape)
        at_ms = added[point - before - 1].decided_at_ms
        rows.append((experiment.id, point, at_ms, Packed.of(served).to_bytes()))
    bulk.insert_or_skip(connection, curve, rows)


def read_curve(connection: Connection, experiment: Experiment) -> Curve:
    """Returns the curve's stored points, plus a last one for the current totals."""
    now = read(connection, experiment).counts.trials
    earlier = select(curve).where(curve.c.experiment_id == experiment.id, curve.c.trials < int(now.sum()))
    rows = connection.execute(earlier.order_by(curve.c.trials)).all()
    stored = [Packed.from_bytes(row.served).unpack(*now.shape) for row in rows]
    return Curve([*(row.at_ms for row in rows), last_time(connection, experiment)], np.array([*stored, now]))
