"""Stores each variant's running totals, and the curve: its cumulative number of trials over time."""

import math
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
from whicharm.history.tables import curve, experiments, progress, totals
from whicharm.history.trials import last_time
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric, Tally
from whicharm.model.trial import Trial
from whicharm.policies import Floats
from whicharm.stats.sums import Counts, Extremes, Packed

# The numbers of trials at which the curve has a point. They are ever further apart, so there are few.
_POINTS = [int(point) for point in np.unique(np.ceil(1.08 ** np.arange(400)))]


class Totals(NamedTuple):
    """A metric's running totals. Each array has the shape (strata, slots)."""

    counts: Counts
    extremes: Extremes
    late: Floats  # trials whose only reward came late
    expired: Floats  # trials that matured with no reward
    counted_rewards: Floats
    late_rewards: Floats
    capped: Floats  # trials whose reward lies outside the range


class Increment(Struct):
    """What a transaction adds to one row of the totals."""

    trials: int = 0
    rewarded: int = 0
    total: float = 0.0
    squares: float = 0.0
    late: int = 0
    expired: int = 0
    counted_rewards: int = 0
    late_rewards: int = 0
    capped: int = 0

    def count(self, tally: Tally, metric: Metric, counted_by: Metric, sign: int = 1) -> float:
        """Adds one trial's rewards, or subtracts them if `sign` is -1.

        `counted_by` is the metric whose range caps their sum: `metric`, or its old form during a recount.
        Returns the trial's outcome minus `metric.missing`, for its cohort: 0 if no reward came in time.
        """
        self.late += sign * tally.only_late
        self.late_rewards += sign * tally.late_rewards
        self.counted_rewards += sign * (tally.rewards - tally.late_rewards)
        if tally.reward is None:
            return 0.0
        capped = counted_by.value(tally)
        excess: float = metric.excess(capped)
        self.rewarded += sign
        self.total += sign * excess
        self.squares += sign * excess**2
        # Sums of decimal fractions can pass a bound by a rounding error.
        self.capped += sign * (abs(capped - tally.reward) > 1e-9 * counted_by.span)
        return excess


class Increments(defaultdict[tuple[int, int, int, int], Increment]):
    """What a transaction adds to the totals, by experiment id, metric's position, stratum and variant id."""

    def __init__(self) -> None:
        super().__init__(Increment)

    def store(self, connection: Connection) -> None:
        bulk.insert_or_add(connection, totals, [(*key, *astuple(amounts)) for key, amounts in self.items()])


class Curve(NamedTuple):
    at_ms: list[int]
    served: Floats  # (points, strata, slots): the trials up to each point


def read(connection: Connection, experiment: Experiment, metric: Metric | None = None) -> Totals:
    """Returns a metric's totals, by default the main metric's."""
    metric_of = metric or experiment.metric
    position = metric_of.position
    query = select(totals).filter_by(experiment_id=experiment.id, metric=position)
    slot_of = experiment.roster.slot_of
    arrays = np.zeros((len(Increment.__struct_fields__), *experiment.shape))
    for _, _, stratum, variant, *values in connection.execute(query):
        if variant in slot_of:
            arrays[:, stratum, slot_of[variant]] = values
    counts = Counts(*arrays[:4], *np.zeros_like(arrays[:3]))
    return Totals(counts, Extremes(*metric_of.ends), *arrays[4:])


def rescale(
    connection: Connection, experiment: Experiment, metric: Metric, scale: float, offset: float
) -> None:
    """Rewrites a metric's totals for a widened range, as if each rescaled reward x were scale·x + offset."""
    sums = totals.c
    successes = scale * sums.successes + offset * sums.rewarded
    squares = scale**2 * sums.squares + 2 * scale * offset * sums.successes + offset**2 * sums.rewarded
    statement = update(totals).filter_by(experiment_id=experiment.id, metric=metric.position)
    connection.execute(statement.values(successes=successes, squares=squares))


def clear_expired(connection: Connection, experiment_id: int, metric: Metric) -> None:
    statement = update(totals).filter_by(experiment_id=experiment_id, metric=metric.position)
    connection.execute(statement.values(expired=0))


def count_all(connection: Connection, simulated: bool) -> tuple[int, int, int]:
    """Returns the numbers of experiments, trials and rewarded trials, for simulated or for real traffic."""
    chosen = experiments.c.simulated == simulated
    sums = select(func.sum(totals.c.trials), func.sum(totals.c.rewarded)).where(totals.c.metric == 0)
    trials, rewards = connection.execute(sums.where(totals.c.experiment_id == experiments.c.id, chosen)).one()
    count = connection.execute(select(func.count()).where(chosen)).scalar_one()
    return count, int(trials or 0), int(rewards or 0)


def extend_curve(connection: Connection, experiment: Experiment, before: int, added: Sequence[Trial]) -> None:
    """Stores the curve's points that are passed as `added` raises the number of trials from `before`.

    Call it before the stored totals include `added`.
    """
    if not (passed := _POINTS[bisect_right(_POINTS, before) : bisect_right(_POINTS, before + len(added))]):
        return
    start, rows = read(connection, experiment).counts.trials, []
    shape_by_id = len(experiment.strata), len(experiment.definition.variants)
    cells = np.array([trial.stratum * shape_by_id[1] + trial.variant for trial in added])
    for point in passed:
        by_id = np.bincount(cells[: point - before], minlength=math.prod(shape_by_id)).reshape(shape_by_id)
        served = start + experiment.roster.by_slot(by_id.astype(float))
        at_ms = added[point - before - 1].decided_at_ms
        rows.append((experiment.id, point, at_ms, Packed.of(served).to_bytes()))
    bulk.insert_or_skip(connection, curve, rows)


def read_curve(connection: Connection, experiment: Experiment) -> Curve:
    """Returns the curve's stored points, plus a last one for the current totals."""
    now = read(connection, experiment).counts.trials
    all_trials = select(progress.c.trials).filter_by(experiment_id=experiment.id).scalar_subquery()
    earlier = select(curve).where(curve.c.experiment_id == experiment.id, curve.c.trials < all_trials)
    rows = connection.execute(earlier.order_by(curve.c.trials)).all()
    stored = [Packed.from_bytes(row.served).unpack(*now.shape) for row in rows]
    return Curve([*(row.at_ms for row in rows), last_time(connection, experiment)], np.array([*stored, now]))
