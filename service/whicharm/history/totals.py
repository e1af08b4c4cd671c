"""Stores each variant's running totals, and the curve: its cumulative number of trials over time."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from sqlalchemy import Double, bindparam, cast, delete, func, select, union_all, update

from whicharm.history import bulk
from whicharm.history.database import Connection
from whicharm.history.scopes import within
from whicharm.history.tables import (
    curve,
    deletions,
    experiments,
    progress,
    pruned_totals,
    retired_totals,
    totals,
)
from whicharm.history.trials import last_time
from whicharm.model.access import Scope
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric, Tally
from whicharm.model.roster import NO_SLOT
from whicharm.model.trial import Trial
from whicharm.policies import Floats
from whicharm.stats.sums import Counts, Extremes, Packed

# The numbers of trials at which the curve has a point. They are ever further apart, so there are few.
_POINTS = [int(point) for point in np.unique(np.ceil(1.08 ** np.arange(400)))]


class RetiredTotals(NamedTuple):
    """A metric's totals over all the retired variants: a row of `retired_totals`, without its key."""

    trials: int = 0
    rewarded: int = 0
    late: int = 0
    counted_rewards: int = 0
    late_rewards: int = 0
    lowest: float | None = None
    highest: float | None = None


class Totals(NamedTuple):
    """A metric's running totals. Each array has the shape (strata, slots)."""

    counts: Counts
    extremes: Extremes  # of the retired variants too
    retired: RetiredTotals
    late: Floats  # trials whose only reward came late
    expired: Floats  # trials that matured with no reward
    counted_rewards: Floats
    late_rewards: Floats
    capped: Floats  # trials whose reward, or under a mean any of whose rewards, lies outside the range


class Increment(Struct):
    """What a transaction adds to one row of the totals."""

    trials: int = 0
    rewarded: int = 0
    total: float = 0.0
    squares: float = 0.0
    products: float = 0.0
    event_squares: int = 0
    successes: float = 0.0
    late: int = 0
    expired: int = 0
    counted_rewards: int = 0
    late_rewards: int = 0
    capped: int = 0
    lowest: float | None = None
    highest: float | None = None

    def count(self, tally: Tally, metric: Metric, counted_by: Metric, sign: int = 1) -> float:
        """Adds one trial's rewards, or subtracts them if `sign` is -1. Returns the trial's outcome.

        `counted_by` is the metric whose range caps them: `metric`, or its old form during a recount.
        """
        self.late += sign * tally.only_late
        self.late_rewards += sign * tally.late_rewards
        if tally.reward is None:
            return 0.0
        excess, events = counted_by.outcome(tally), metric.events(tally)
        self.counted_rewards += sign * tally.counted_rewards
        self.rewarded += sign
        self.total += sign * excess
        self.squares += sign * excess**2
        self.products += sign * events * excess
        self.event_squares += sign * events**2
        self.successes += sign * _successes(metric, excess, events or 1)
        self.capped += sign * (tally.has_capped if events else counted_by.is_outside(tally.reward))
        return excess

    def reach(self, excess: float) -> None:
        """Makes the extremes include an excess."""
        if self.lowest is None or excess < self.lowest:
            self.lowest = excess
        if self.highest is None or excess > self.highest:
            self.highest = excess


def _successes(metric: Metric, total: Any, count: Any) -> Any:
    """Returns the sum of `count` excesses, each rescaled to [0, 1]. Takes numbers, or SQL columns."""
    worst, _ = metric.ends
    return (total - worst * count) / metric.span


class Increments(defaultdict[tuple[int, int, int, int], Increment]):
    """What a transaction adds to the totals, by experiment id, metric's position, stratum and variant id."""

    def __init__(self) -> None:
        super().__init__(Increment)

    def store(self, connection: Connection, *of: Experiment) -> None:
        """Stores the increments. `of` lists their experiments, which say which variants are retired."""
        rows = [(*key, *astuple(amounts)) for key, amounts in self.items()]
        bulk.insert_or_add(connection, totals, rows, least="lowest", most="highest")
        live = {experiment.id: experiment.variants for experiment in of}
        _pool(connection, [row for row in rows if row[3] not in live[row[0]]])


def _pool(connection: Connection, rows: Sequence[Sequence[Any]]) -> None:
    """Adds rows of the totals to `retired_totals`."""
    places = [totals.c.keys().index(name) for name in retired_totals.c.keys()]  # noqa: SIM118
    pooled = [tuple(row[place] for place in places) for row in rows]
    bulk.insert_or_add(connection, retired_totals, pooled, least="lowest", most="highest")


class Curve(NamedTuple):
    at_ms: list[int]
    served: Floats  # (points, strata, slots): the trials up to each point
    trials: list[int]  # likewise, of all variants together, retired ones too


_OF_METRIC = select(totals).filter_by(experiment_id=bindparam("id"), metric=bindparam("metric"))
# The strata are listed too, so that the index can skip the other variants.
_OF_VARIANTS = _OF_METRIC.where(
    totals.c.segment.in_(bindparam("strata")), totals.c.variant.in_(bindparam("variants"))
)
_RETIRED = select(*retired_totals.c[RetiredTotals._fields])
_RETIRED = _RETIRED.filter_by(experiment_id=bindparam("id"), metric=bindparam("metric"))


def read(connection: Connection, experiment: Experiment, metric: Metric | None = None) -> Totals:
    """Returns a metric's totals, by default the main metric's."""
    metric = metric or experiment.metric
    key, retired = {"id": experiment.id, "metric": metric.position}, RetiredTotals()
    if experiment.retired:
        rows = _rows_of(connection, experiment, metric, experiment.roster.ids)
        retired = RetiredTotals(*connection.execute(_RETIRED, key).first() or ())
    else:
        rows = connection.execute(_OF_METRIC, key).all()
    slot_of, names = experiment.roster.slot_of, Increment.__struct_fields__[:-2]
    arrays, seen = np.zeros((len(names), *experiment.shape)), {retired.lowest, retired.highest}
    for _, _, stratum, variant, *values, lowest, highest in rows:
        seen |= {lowest, highest}
        arrays[:, stratum, slot_of[variant]] = values
    by_name = dict(zip(names, arrays, strict=True))
    by_name["events"] = by_name["counted_rewards"] * metric.is_mean
    counts = Counts(*(by_name[name] for name in Counts._fields))
    extremes = Extremes(*metric.extremes(each for each in seen if each is not None))
    return Totals(counts, extremes, retired, *(by_name[name] for name in Totals._fields[3:]))


def of_variants(
    connection: Connection, experiment: Experiment, metric: Metric, ids: Collection[int]
) -> dict[int, Increment]:
    """Returns each variant's totals over all strata, by id, even if it is retired. They lack the extremes."""
    rows: dict[int, list[list[Any]]] = {variant: [] for variant in ids}
    for _, _, _, variant, *values, _, _ in _rows_of(connection, experiment, metric, ids):
        rows[variant].append(values)
    return {variant: Increment(*map(sum, zip(*own, strict=True))) for variant, own in rows.items()}


def has_capped(connection: Connection, experiment: Experiment, metric: Metric) -> bool:
    """Returns whether the metric's range has capped a reward of any variant, retired ones included."""
    query = _OF_METRIC.where(totals.c.capped > 0).limit(1)
    return connection.execute(query, {"id": experiment.id, "metric": metric.position}).first() is not None


def _rows_of(
    connection: Connection, experiment: Experiment, metric: Metric, ids: Collection[int]
) -> Sequence[Sequence[Any]]:
    cells = {"strata": list(range(len(experiment.strata))), "variants": list(ids)}
    return connection.execute(_OF_VARIANTS, {"id": experiment.id, "metric": metric.position, **cells}).all()


def keep_slots(connection: Connection, experiment: Experiment, kept: list[int]) -> None:
    """Adds the variants outside `kept` to `retired_totals`, and takes them out of the curve."""
    leaving = np.delete(experiment.roster.id_array, kept).tolist()
    for metric in experiment.metrics:
        _pool(connection, _rows_of(connection, experiment, metric, leaving))
    is_own = curve.c.experiment_id == experiment.id
    points = [
        (*columns, Packed.of(Packed.from_bytes(served).unpack(*experiment.shape)[:, kept]).to_bytes())
        for *columns, served in connection.execute(select(curve).where(is_own))
    ]
    connection.execute(delete(curve).where(is_own))
    bulk.insert_or_skip(connection, curve, points)


def rescale_successes(connection: Connection, experiment: Experiment, metric: Metric) -> None:
    """Rewrites the column `successes` for the metric's new range."""
    count = cast(totals.c.counted_rewards if metric.is_mean else totals.c.rewarded, Double)
    statement = update(totals).filter_by(experiment_id=experiment.id, metric=metric.position)
    connection.execute(statement.values(successes=_successes(metric, totals.c.total, count)))


def rewind_expired(connection: Connection, experiment_id: int, metric: Metric) -> None:
    """Leaves only the pruned trials in the column `expired`."""
    is_same = (column == pruned_totals.c[column.name] for column in totals.primary_key)
    pruned = select(pruned_totals.c.expired).where(*is_same).scalar_subquery()
    statement = update(totals).filter_by(experiment_id=experiment_id, metric=metric.position)
    connection.execute(statement.values(expired=func.coalesce(pruned, 0)))


def count_pruned(connection: Connection, experiment_id: int, metric: Metric) -> int:
    """Returns how many of the trials that the metric covers have been pruned."""
    is_own = pruned_totals.c.experiment_id == experiment_id, pruned_totals.c.metric == metric.position
    return int(connection.scalar(select(func.sum(pruned_totals.c.trials)).where(*is_own)) or 0)


def count_all(connection: Connection, scope: Scope, simulated: bool) -> tuple[int, int, int]:
    """Returns the numbers of experiments, trials and rewarded trials, for simulated or for real traffic."""
    chosen = (experiments.c.simulated == simulated) & within(connection, experiments.c.name, scope)
    if simulated or scope.is_limited:
        is_chosen = totals.c.experiment_id.in_(select(experiments.c.id).where(chosen))
    else:  # nearly all are, and one pass that skips the rest is quicker than a look-up for each
        rest = select(experiments.c.id).where(experiments.c.simulated), select(deletions.c.experiment_id)
        is_chosen = totals.c.experiment_id.not_in(union_all(*rest))
    sums = select(func.sum(totals.c.trials), func.sum(totals.c.rewarded)).where(totals.c.metric == 0)
    trials, rewards = connection.execute(sums.where(is_chosen)).one()
    count = connection.execute(select(func.count()).where(chosen)).scalar_one()
    return count, int(trials or 0), int(rewards or 0)


def extend_curve(connection: Connection, experiment: Experiment, before: int, added: Sequence[Trial]) -> None:
    """Stores the curve's points that are passed as `added` raises the number of trials from `before`.

    Call it before the stored totals include `added`.
    """
    if not (passed := _POINTS[bisect_right(_POINTS, before) : bisect_right(_POINTS, before + len(added))]):
        return
    start, rows = read(connection, experiment).counts.trials, []
    slots = experiment.roster.slots([trial.variant for trial in added])
    cells = np.array([trial.stratum for trial in added]) * start.shape[1] + slots
    for point in passed:
        live = cells[: point - before][slots[: point - before] != NO_SLOT]
        served = start + np.bincount(live, minlength=start.size).reshape(start.shape)
        at_ms = added[point - before - 1].decided_at_ms
        rows.append((experiment.id, point, at_ms, Packed.of(served).to_bytes()))
    bulk.insert_or_skip(connection, curve, rows)


def read_curve(connection: Connection, experiment: Experiment) -> Curve:
    """Returns the curve's stored points, plus a last one for the current totals."""
    current = read(connection, experiment)
    now = current.counts.trials
    all_trials = select(progress.c.trials).filter_by(experiment_id=experiment.id).scalar_subquery()
    earlier = select(curve).where(curve.c.experiment_id == experiment.id, curve.c.trials < all_trials)
    rows = connection.execute(earlier.order_by(curve.c.trials)).all()
    stored = [Packed.from_bytes(row.served).unpack(*now.shape) for row in rows]
    times_ms = [*(row.at_ms for row in rows), last_time(connection, experiment)]
    trials = [*(row.trials for row in rows), int(now.sum()) + current.retired.trials]
    return Curve(times_ms, np.array([*stored, now]), trials)
