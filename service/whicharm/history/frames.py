"""Reads trials and their rewards as frames, summed in SQL, with the allocations that they were drawn from.

A reward's age is how long after its trial it arrived, whenever it occurred: only by its arrival can the
history be known to be complete.
"""

from collections.abc import Iterator, Sequence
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
from whicharm.history.tables import contexts, predictions, rewards, stragglers, trials
from whicharm.history.trials import at_positions, in_order, same_decision, stored_allocations
from whicharm.model.definition import MAX_LISTED
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.model.roster import NO_SLOT
from whicharm.model.trial import Position, decode_allocations
from whicharm.policies import Floats
from whicharm.stats.frame import Frame, Moments, Predicted
from whicharm.stats.sums import Ints

# Each trial can have an allocation of its own, with a thousand variants. This bounds a frame's memory.
_NUMBERS_A_FRAME = 1_000_000
_FOREVER_MS = 2**62

Query = Select[*tuple[Any, ...]]
# A row's age, stratum, variant id, allocation id and any probabilities of its own.
Origin = tuple[Any, ...]


class Span(NamedTuple):
    """The trials past the position `after` and up to `through`, and their rewards between two ages."""

    after: Position
    through: Position
    younger_ms: int = -_FOREVER_MS
    older_ms: int = _FOREVER_MS
    age: int = 0  # which of the sequential test's ages that is


class _Extras(NamedTuple):
    """What else to read of each trial."""

    has_contexts: bool  # its own probabilities
    predicted_metric: int | None  # its prediction of the metric at this position


class FrameReader:
    """Gathers the rows of several spans, so that their allocations are read together."""

    def __init__(
        self, connection: Connection, experiment: Experiment, metric: Metric, has_predictions: bool = False
    ) -> None:
        self._connection, self._experiment, self._metric = connection, experiment, metric
        self._extras = _Extras(
            bool(experiment.definition.features), metric.position if has_predictions else None
        )
        self._origins: list[Origin] = []
        self._moments: list[Floats] = []
        self._predicted: list[Floats] = []

    def __bool__(self) -> bool:
        return bool(self._origins)

    def read(self, span: Span) -> None:
        self._add_trials(span, _trials_query(self._extras))
        self._add_rewards(span, _rewards_query(self._metric, self._extras))

    def read_stragglers(self, span: Span, waiting: Stragglers) -> None:
        """Reads what the metric's stragglers add to a span that was read before they were stored."""
        of_trials, of_rewards = (
            [position for position in positions if span.after < position <= span.through]
            for positions in waiting
        )
        for wanted in at_positions(trials, of_trials):
            self._add_trials(span, _select_trials(self._extras, wanted))
        # A cap makes a reward's worth depend on the trial's others, so take the trial with and without it.
        for wanted in at_positions(rewards, of_rewards):
            for only, sign in ((wanted, 1), (wanted & _IS_NO_STRAGGLER, -1)):
                self._add_rewards(span, _select_rewards(self._metric, self._extras, only), sign)

    def frames(self, with_retired: bool = False) -> Iterator[Frame]:
        """Yields all that has been read, split into frames to bound memory.

        Retired variants' trials are left out, unless `with_retired` gives them columns after the slots'.
        """
        if not self:
            return
        moments, predicted = np.hstack(self._moments), np.hstack(self._predicted) if self._predicted else None
        for rows, frame in as_frames(
            self._connection, self._experiment, self._origins, moments, with_retired
        ):
            yield frame if predicted is None else frame._replace(predicted=predicted[:, rows])

    def _add_trials(self, span: Span, query: Query) -> None:
        has_predictions = self._extras.predicted_metric is not None
        sums = self._run(span, query, 1 + 2 * has_predictions)
        self._moments.append(np.pad(sums[:1], ((0, len(Moments._fields) - 1), (0, 0))))
        if has_predictions:
            self._predicted.append(np.pad(sums[1:], ((0, len(Predicted._fields) - 2), (0, 0))))

    def _add_rewards(self, span: Span, query: Query, sign: int = 1) -> None:
        has_predictions = self._extras.predicted_metric is not None
        sums = self._run(span, query, 4 + has_predictions)
        if sums.size:
            moments = _gained(self._metric, sums[:4])
            self._moments.append(sign * np.array(moments))
            if has_predictions:
                self._predicted.append(sign * np.array(Predicted.of(sums[4], moments)))

    def _run(self, span: Span, query: Query, figures: int) -> Floats:
        """Notes where each of the query's rows belongs, and returns its last columns as (figures, rows)."""
        rows = self._connection.execute(query, _parameters(self._experiment, span)).all()
        self._origins += [(span.age, *row[:-figures]) for row in rows]
        return np.array([row[-figures:] for row in rows], float).reshape(-1, figures).T


def as_frames(
    connection: Connection,
    experiment: Experiment,
    origins: Sequence[Origin],
    moments: Floats,
    with_retired: bool = False,
) -> Iterator[tuple[Ints, Frame]]:
    """Yields rows as frames, like `FrameReader.frames`, each after the numbers of the rows that it holds."""
    roster = experiment.roster
    ages, strata, variants, allocation_ids, own = zip(*origins, strict=True)
    numbers: dict[int | bytes, int] = {}  # of each distinct allocation
    keys = (mine or shared for shared, mine in zip(allocation_ids, own, strict=True))
    places = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    columns = np.array([variants, strata, ages])
    is_wanted = (roster.slots(columns[0]) != NO_SLOT) | with_retired
    distinct, size = list(numbers), _NUMBERS_A_FRAME // min(roster.id_count, MAX_LISTED)
    for first in range(0, len(distinct), size):
        if not (rows := np.flatnonzero(is_wanted & (first <= places) & (places < first + size))).size:
            continue
        page = distinct[first : first + size]
        stored = stored_allocations(connection, experiment, (key for key in page if isinstance(key, int)))
        encoded = [stored[key] if isinstance(key, int) else key for key in page]
        allocations, ids = decode_allocations(encoded, roster)
        of_variants, of_strata, of_ages = columns[:, rows]
        order = np.argsort(ids)
        slots = order[np.searchsorted(ids, of_variants, sorter=order)]
        kept, dropped = np.hsplit(allocations, [len(ids if with_retired else roster)])
        by_row = slots, of_strata, of_ages, moments[:, rows], places[rows] - first
        yield rows, Frame(*by_row, kept, left_out=(dropped > 0).sum(1))


def _parameters(experiment: Experiment, span: Span) -> dict[str, int]:
    parameters = {"experiment_id": experiment.id, "younger_ms": span.younger_ms}
    parameters |= {"older_ms": span.older_ms, "after_ms": span.after[0], "after_nonce": span.after[1]}
    return parameters | {"through_ms": span.through[0], "through_nonce": span.through[1]}


def _excess(metric: Metric, total: Floats, count: Floats) -> Floats:
    """Returns each trial's excess, given the sum and the number of its rewards."""
    value = total if metric.is_mean else np.clip(total, metric.low, metric.high)
    return np.where(count > 0, metric.excess(value), 0)


def _gained(metric: Metric, figures: Floats) -> Moments:
    """Returns what each trial's rewards add between two ages, given the four figures of `_select_gains`."""
    before, after = ((_excess(metric, total, count), count) for total, count in np.split(figures, 2))
    return Moments.between(before, after)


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


def read_gains(
    connection: Connection,
    experiment: Experiment,
    metric: Metric,
    span: Span,
    columns: tuple[Column[Any], ...],
    only: Condition | None = None,
) -> tuple[list[tuple[Any, ...]], Moments]:
    """Returns these columns of each trial that has a reward in the span, and what its rewards there add.

    `only` picks the rewards, in place of the span's positions.
    """
    query = _gains_query(metric, columns) if only is None else _select_gains_with(metric, columns, only)
    rows = connection.execute(query, _parameters(experiment, span)).all()
    sums = np.array([row[-4:] for row in rows], float).reshape(-1, 4).T
    return [tuple(row[:-4]) for row in rows], _gained(metric, sums)


def _select_gains_with(metric: Metric, columns: tuple[Column[Any], ...], wanted: Condition) -> Query:
    gained = _select_gains(metric, wanted).subquery()
    own = (gained.c[each.name] if each.primary_key else _looked_up(each, gained) for each in columns)
    return select(*own, *list(gained.c)[-4:])


@lru_cache(2000)
def _gains_query(metric: Metric, columns: tuple[Column[Any], ...]) -> Query:
    return _select_gains_with(metric, columns, _in_span(rewards))


_CELL = trials.c.segment, trials.c.variant, trials.c.allocation_id
_IS_NO_STRAGGLER = _looked_up(
    stragglers.c.nonce,
    rewards,
    *(stragglers.c[name] == rewards.c[name] for name in ("metric", "event_id")),
    stragglers.c.is_trial == false(),
).is_(None)


def _prediction(extras: _Extras, decision: FromClause) -> list[ColumnElement[Any]]:
    """Returns the column of a decision's prediction, if that is to be read."""
    if extras.predicted_metric is None:
        return []
    is_made = predictions.c.after_age_ms < bindparam("older_ms", type_=BigInteger)
    is_own = predictions.c.metric == extras.predicted_metric
    stored = _looked_up(predictions.c.prediction, decision, is_own, is_made)
    return [func.coalesce(stored, 0.0).label("prediction")]


def _select_trials(extras: _Extras, wanted: Condition) -> Query:
    """Selects each stratum, variant, allocation and any personal probabilities, with its number of trials.

    The sum of their predictions, and of its squares, follow if they are to be read.
    """
    query = select(*_CELL).where(trials.c.experiment_id == bindparam("experiment_id"), wanted)
    personal = _looked_up(contexts.c.probabilities, trials) if extras.has_contexts else null()
    if not (prediction := _prediction(extras, trials)):
        if extras.has_contexts:
            return query.add_columns(personal, literal(1))
        return query.add_columns(personal, func.count()).group_by(*_CELL)
    # The offset keeps the database from merging the two queries, and looking each prediction up three times.
    *cell, own, value = query.add_columns(personal.label("own"), *prediction).offset(0).subquery().c
    if extras.has_contexts:
        return select(*cell, own, literal(1), value, value * value)
    return select(*cell, null(), func.count(), func.sum(value), func.sum(value * value)).group_by(*cell)


def _select_gains(metric: Metric, wanted: Condition) -> Query:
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
    return by_trial.group_by(*key).having(func.max(age_ms) > younger_ms)


def _select_rewards(metric: Metric, extras: _Extras, wanted: Condition) -> Query:
    """Selects the figures of `_select_gains`, after each trial's cell, and before any prediction."""
    gained = _select_gains(metric, wanted).subquery()
    personal = _looked_up(contexts.c.probabilities, gained) if extras.has_contexts else null()
    cell = (_looked_up(column, gained) for column in _CELL)
    return select(*cell, personal, *list(gained.c)[-4:], *_prediction(extras, gained))


# These are cached, since building a query takes longer than running it on a quiet experiment.
@lru_cache
def _trials_query(extras: _Extras) -> Query:
    return _select_trials(extras, _in_span(trials))


@lru_cache(2000)
def _rewards_query(metric: Metric, extras: _Extras) -> Query:
    return _select_rewards(metric, extras, _in_span(rewards))
