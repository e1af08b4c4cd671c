"""Reads trials and their rewards as frames, summed in SQL, with the allocations that they were drawn from.

A reward's age is how long after its trial it arrived, whenever it occurred: only by its arrival can the
history be known to be complete.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import BigInteger, ColumnElement, Select, bindparam, case, func, literal, null, select, tuple_

from whicharm.history.database import Connection
from whicharm.history.rewards import capped, is_counted
from whicharm.history.tables import contexts, rewards, stragglers, trials
from whicharm.history.trials import in_order, same_decision, stored_allocations
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.model.trial import Position, decode_allocations
from whicharm.policies import Floats
from whicharm.stats.frame import Frame, Moments

# Each trial can have an allocation of its own, with a thousand variants. This bounds a frame's memory.
_NUMBERS_A_FRAME = 1_000_000
_FOREVER_MS = 2**62


class Span(NamedTuple):
    """The trials past the position `after` and up to `through`, and their rewards between two ages."""

    after: Position
    through: Position
    younger_ms: int = -_FOREVER_MS
    older_ms: int = _FOREVER_MS
    age: int = 0  # which of the sequential test's ages that is


class FrameReader:
    """Gathers the rows of several spans, so that their allocations are read together."""

    def __init__(self, connection: Connection, experiment: Experiment, metric: Metric) -> None:
        self._connection, self._experiment, self._metric = connection, experiment, metric
        self._has_contexts = bool(experiment.definition.features)
        # Each row's age, stratum, variant id, allocation id and any probabilities of its own.
        self._origins: list[tuple[Any, ...]] = []
        self._moments: list[Floats] = []

    def __bool__(self) -> bool:
        return bool(self._origins)

    def read(self, span: Span) -> None:
        self._add_trials(span, _trials_query(self._has_contexts))
        self._add_rewards(span, _rewards_query(self._metric, self._has_contexts))

    def read_stragglers(self, span: Span) -> None:
        """Reads what the metric's stragglers add to a span that was read before they were stored."""
        listed = select(*in_order(stragglers)).filter_by(
            experiment_id=self._experiment.id, metric=self._metric.position
        )
        is_straggler = tuple_(*in_order(trials)).in_(listed.where(stragglers.c.is_trial))
        self._add_trials(span, _trials_query(self._has_contexts).where(is_straggler))
        # A cap makes a reward's worth depend on the trial's others, so take the trial with and without it.
        listed = listed.where(~stragglers.c.is_trial)
        of_trials = tuple_(*in_order(rewards)).in_(listed)
        is_listed = tuple_(*in_order(rewards), rewards.c.event_id).in_(
            listed.add_columns(stragglers.c.event_id)
        )
        for only, sign in ((of_trials, 1), (of_trials & ~is_listed, -1)):
            self._add_rewards(span, _build_rewards_query(self._metric, self._has_contexts, only), sign)

    def frames(self) -> Iterator[Frame]:
        """Yields all that has been read, split into frames to bound memory."""
        if not self:
            return
        roster, moments = self._experiment.roster, np.hstack(self._moments)
        ages, strata, variants, allocation_ids, own = zip(*self._origins, strict=True)
        numbers: dict[int | bytes, int] = {}  # of each distinct allocation
        keys = (mine or shared for shared, mine in zip(allocation_ids, own, strict=True))
        places = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        columns = np.array([[roster.slot_of[variant] for variant in variants], strata, ages])
        distinct, size = list(numbers), max(_NUMBERS_A_FRAME // roster.id_count, 1)
        for first in range(0, len(distinct), size):
            page, is_in = distinct[first : first + size], (first <= places) & (places < first + size)
            shared_ids = (key for key in page if isinstance(key, int))
            stored = stored_allocations(self._connection, self._experiment, shared_ids)
            encoded = [stored[key] if isinstance(key, int) else key for key in page]
            allocations = roster.by_slot(decode_allocations(encoded, roster.id_count))
            slots, of_strata, of_ages = columns[:, is_in]
            yield Frame(slots, of_strata, of_ages, moments[:, is_in], places[is_in] - first, allocations)

    def _add_trials(self, span: Span, query: Select[*tuple[Any, ...]]) -> None:
        counts = self._run(span, query, 1)
        self._moments.append(np.pad(counts, ((0, len(Moments._fields) - 1), (0, 0))))

    def _add_rewards(self, span: Span, query: Select[*tuple[Any, ...]], sign: int = 1) -> None:
        sums = self._run(span, query, 4)
        if sums.size:
            before, after = (
                (_excess(self._metric, total, count), count) for total, count in np.split(sums, 2)
            )
            self._moments.append(sign * np.array(Moments.between(before, after)))

    def _run(self, span: Span, query: Select[*tuple[Any, ...]], figures: int) -> Floats:
        """Notes where each of the query's rows belongs, and returns its last columns as (figures, rows)."""
        parameters = {"experiment_id": self._experiment.id, "younger_ms": span.younger_ms}
        parameters |= {"older_ms": span.older_ms, "after_ms": span.after[0], "after_nonce": span.after[1]}
        parameters |= {"through_ms": span.through[0], "through_nonce": span.through[1]}
        rows = self._connection.execute(query, parameters).all()
        self._origins += [(span.age, *row[:-figures]) for row in rows]
        return np.array([row[-figures:] for row in rows], float).reshape(-1, figures).T


def _excess(metric: Metric, total: Floats, count: Floats) -> Floats:
    """Returns each trial's excess, given the sum and the number of its rewards."""
    value = total if metric.is_mean else np.clip(total, metric.low, metric.high)
    return np.where(count > 0, metric.excess(value), 0)


def _in_span(table: Any) -> ColumnElement[bool]:
    position = tuple_(*in_order(table))
    after, through = (
        tuple_(bindparam(f"{end}_ms", type_=BigInteger), bindparam(f"{end}_nonce", type_=BigInteger))
        for end in ("after", "through")
    )
    is_own: ColumnElement[bool] = table.c.experiment_id == bindparam("experiment_id")
    return is_own & (position > after) & (position <= through)


def _origins(has_contexts: bool) -> Select[*tuple[Any, ...]]:
    """Selects each trial's stratum, variant and allocation, and any probabilities of its own."""
    cell = trials.c.segment, trials.c.variant, trials.c.allocation_id
    if not has_contexts:
        return select(*cell, null())
    return select(*cell, contexts.c.probabilities).outerjoin_from(
        trials, contexts, same_decision(trials, contexts)
    )


@lru_cache
def _trials_query(has_contexts: bool) -> Select[*tuple[Any, ...]]:
    origins = _origins(has_contexts).where(_in_span(trials))
    if has_contexts:
        return origins.add_columns(literal(1))
    return origins.add_columns(func.count()).group_by(*list(origins.selected_columns)[:3])


def _build_rewards_query(
    metric: Metric, has_contexts: bool, *only: ColumnElement[bool]
) -> Select[*tuple[Any, ...]]:
    """Selects the trials with a reward between the two ages, with their rewards' sum and number at each."""
    age_ms = rewards.c.rewarded_at_ms - rewards.c.decided_at_ms
    is_earlier = age_ms <= bindparam("younger_ms", type_=BigInteger)
    value = capped(metric) if metric.is_mean else rewards.c.reward
    figures = (
        func.sum(case((is_earlier, value), else_=0.0)).label("earlier_total"),
        func.count(case((is_earlier, 1))).label("earlier_count"),
        func.sum(value).label("total"),
        func.count().label("number"),
    )
    key = rewards.c.experiment_id, *in_order(rewards)
    wanted = _in_span(rewards), rewards.c.metric == metric.position, is_counted(metric), *only
    by_trial = select(*key, *figures).where(*wanted, age_ms <= bindparam("older_ms", type_=BigInteger))
    gained = by_trial.group_by(*key).having(func.max(age_ms) > bindparam("younger_ms")).subquery()
    query = _origins(has_contexts).add_columns(*list(gained.c)[len(key) :])
    return query.join_from(trials, gained, same_decision(gained, trials))


# Building a query takes longer than running it on a quiet experiment.
_rewards_query = lru_cache(2000)(_build_rewards_query)
