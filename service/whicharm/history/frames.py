"""Reads trials and their rewards as frames, summed in SQL, with the allocations that they were drawn from.

A reward's age is how long after its trial it arrived, whenever it occurred: only by its arrival can the
history be known to be complete.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    FromClause,
    Select,
    Table,
    bindparam,
    case,
    false,
    func,
    literal,
    null,
    select,
)

from whicharm.history.database import Condition, Connection
from whicharm.history.rewards import capped, is_counted
from whicharm.history.sequential_tests import Stragglers
from whicharm.history.tables import contexts, rewards, stragglers, trials
from whicharm.history.trials import at_positions, in_order, same_decision, stored_allocations
from whicharm.model.definition import MAX_LISTED
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.model.roster import NO_SLOT
from whicharm.model.trial import Position, decode_allocations
from whicharm.policies import Floats
from whicharm.stats.frame import Frame, Moments

# Each trial can have an allocation of its own, with a thousand variants. This bounds a frame's memory.
_NUMBERS_A_FRAME = 1_000_000
_FOREVER_MS = 2**62

Query = Select[*tuple[Any, ...]]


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

    def read_stragglers(self, span: Span, waiting: Stragglers) -> None:
        """Reads what the metric's stragglers add to a span that was read before they were stored."""
        of_trials, of_rewards = (
            [position for position in positions if span.after < position <= span.through]
            for positions in waiting
        )
        for wanted in at_positions(trials, of_trials):
            self._add_trials(span, _select_trials(self._has_contexts, wanted))
        # A cap makes a reward's worth depend on the trial's others, so take the trial with and without it.
        for wanted in at_positions(rewards, of_rewards):
            for only, sign in ((wanted, 1), (wanted & _IS_NO_STRAGGLER, -1)):
                self._add_rewards(span, _select_rewards(self._metric, self._has_contexts, only), sign)

    def frames(self, with_retired: bool = False) -> Iterator[Frame]:
        """Yields all that has been read, split into frames to bound memory.

        Retired variants' trials are left out, unless `with_retired` gives them columns after the slots'.
        """
        if not self:
            return
        roster, moments = self._experiment.roster, np.hstack(self._moments)
        ages, strata, variants, allocation_ids, own = zip(*self._origins, strict=True)
        numbers: dict[int | bytes, int] = {}  # of each distinct allocation
        keys = (mine or shared for shared, mine in zip(allocation_ids, own, strict=True))
        places = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        columns = np.array([variants, strata, ages])
        is_wanted = (roster.slots(columns[0]) != NO_SLOT) | with_retired
        distinct, size = list(numbers), _NUMBERS_A_FRAME // min(roster.id_count, MAX_LISTED)
        for first in range(0, len(distinct), size):
            page, is_in = (
                distinct[first : first + size],
                is_wanted & (first <= places) & (places < first + size),
            )
            if not is_in.any():
                continue
            shared_ids = (key for key in page if isinstance(key, int))
            stored = stored_allocations(self._connection, self._experiment, shared_ids)
            encoded = [stored[key] if isinstance(key, int) else key for key in page]
            allocations, ids = decode_allocations(encoded, roster)
            of_variants, of_strata, of_ages = columns[:, is_in]
            order = np.argsort(ids)
            slots = order[np.searchsorted(ids, of_variants, sorter=order)]
            kept, dropped = np.hsplit(allocations, [len(ids if with_retired else roster)])
            rows = slots, of_strata, of_ages, moments[:, is_in], places[is_in] - first
            yield Frame(*rows, kept, left_out=(dropped > 0).sum(1))

    def _add_trials(self, span: Span, query: Query) -> None:
        counts = self._run(span, query, 1)
        self._moments.append(np.pad(counts, ((0, len(Moments._fields) - 1), (0, 0))))

    def _add_rewards(self, span: Span, query: Query, sign: int = 1) -> None:
        sums = self._run(span, query, 4)
        if sums.size:
            before, after = (
                (_excess(self._metric, total, count), count) for total, count in np.split(sums, 2)
            )
            self._moments.append(sign * np.array(Moments.between(before, after)))

    def _run(self, span: Span, query: Query, figures: int) -> Floats:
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


def _in_span(table: Table) -> Condition:
    (after_ms, after_nonce), (through_ms, through_nonce) = (
        [bindparam(f"{end}_{part}", type_=BigInteger) for part in ("ms", "nonce")]
        for end in ("after", "through")
    )
    time_ms, nonce = in_order(table)
    # PostgreSQL does not see two comparisons of rows as one range, and would expect too many rows.
    is_past = (time_ms > after_ms) | (nonce > after_nonce)
    return (
        time_ms.between(after_ms, through_ms) & is_past & ((time_ms < through_ms) | (nonce <= through_nonce))
    )


def _looked_up(column: Column[Any], decision: FromClause, *only: Condition) -> ColumnElement[Any]:
    """Selects a column from another table's row for the same decision.

    It is no join, since PostgreSQL takes a new experiment to be tiny, and may then compare all pairs of rows.
    """
    return select(column).where(same_decision(column.table, decision), *only).scalar_subquery()


_CELL = trials.c.segment, trials.c.variant, trials.c.allocation_id
_IS_NO_STRAGGLER = _looked_up(
    stragglers.c.nonce,
    rewards,
    *(stragglers.c[name] == rewards.c[name] for name in ("metric", "event_id")),
    stragglers.c.is_trial == false(),
).is_(None)


def _select_trials(has_contexts: bool, wanted: Condition) -> Query:
    """Selects each stratum, variant, allocation and any personal probabilities, with its number of trials."""
    query = select(*_CELL).where(trials.c.experiment_id == bindparam("experiment_id"), wanted)
    if has_contexts:
        return query.add_columns(_looked_up(contexts.c.probabilities, trials), literal(1))
    return query.add_columns(null(), func.count()).group_by(*_CELL)


def _select_rewards(metric: Metric, has_contexts: bool, wanted: Condition) -> Query:
    """Selects the trials with a reward between the two ages, with their rewards' sum and number at each."""
    age_ms = rewards.c.rewarded_at_ms - rewards.c.decided_at_ms
    younger_ms, older_ms = (bindparam(name, type_=BigInteger) for name in ("younger_ms", "older_ms"))
    value = capped(metric) if metric.is_mean else rewards.c.reward
    figures = (
        func.sum(case((age_ms <= younger_ms, value), else_=0.0)).label("earlier_total"),
        func.count(case((age_ms <= younger_ms, 1))).label("earlier_count"),
        func.sum(value).label("total"),
        func.count().label("number"),
    )
    key = rewards.c.experiment_id, *in_order(rewards)
    is_own = (rewards.c.experiment_id == bindparam("experiment_id")) & (rewards.c.metric == metric.position)
    by_trial = select(*key, *figures).where(is_own, wanted, is_counted(metric), age_ms <= older_ms)
    gained = by_trial.group_by(*key).having(func.max(age_ms) > younger_ms).subquery()
    personal = _looked_up(contexts.c.probabilities, gained) if has_contexts else null()
    return select(*(_looked_up(column, gained) for column in _CELL), personal, *list(gained.c)[len(key) :])


# These are cached, since building a query takes longer than running it on a quiet experiment.
@lru_cache
def _trials_query(has_contexts: bool) -> Query:
    return _select_trials(has_contexts, _in_span(trials))


@lru_cache(2000)
def _rewards_query(metric: Metric, has_contexts: bool) -> Query:
    return _select_rewards(metric, has_contexts, _in_span(rewards))
