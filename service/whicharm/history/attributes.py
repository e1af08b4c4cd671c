"""Reads single trials, or what their rewards add at an age, together with the values of their attributes."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import BigInteger, bindparam, select, tuple_

from whicharm.history.contexts import attributes_in
from whicharm.history.database import Condition, Connection
from whicharm.history.frames import Span, as_frames, read_gains
from whicharm.history.tables import contexts, curve, trials
from whicharm.history.trials import at_positions, end_of, first_time, in_order, last_time, same_decision
from whicharm.learners.context.observations import Contexts
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Position
from whicharm.policies import Floats
from whicharm.stats.frame import Frame
from whicharm.stats.sums import Ints

# A sample is taken at this many places in the history, which are the same number of trials apart.
_SAMPLE_PLACES = 200

_COLUMNS = (
    *trials.c["decided_at_ms", "nonce", "segment", "variant", "allocation_id"],
    *contexts.c["context", "probabilities"],
)
_TRIALS = (
    # Lookups, since PostgreSQL takes a new experiment to be tiny, and might join all pairs of rows.
    select(
        *_COLUMNS[:-2],
        *(select(each).where(same_decision(contexts, trials)).label(None) for each in _COLUMNS[-2:]),
    )
    .where(trials.c.experiment_id == bindparam("id"))
    .order_by(*in_order(trials))
)
_AFTER = tuple_(*(bindparam(name, type_=BigInteger) for name in ("after_ms", "after_nonce")))
_PAGE = _TRIALS.where(tuple_(*in_order(trials)) > _AFTER, trials.c.decided_at_ms <= bindparam("through_ms"))
_PAGE = _PAGE.limit(bindparam("limit"))

Row = Sequence[Any]  # of `_COLUMNS`


class DecodedRows(NamedTuple):
    """Rows of single trials. Those of retired variants are in no frame."""

    decided_ms: Ints
    contexts: Contexts
    frames: Iterator[tuple[Ints, Frame]]  # each after the numbers of its rows


class AttributeReader:
    """Gathers trials or rewards, so that their contexts and allocations are decoded together."""

    def __init__(self, connection: Connection, experiment: Experiment) -> None:
        self._connection, self._experiment = connection, experiment
        self._rows: list[Row] = []
        self._ages: list[int] = []
        self._moments: list[Floats] = []

    def __len__(self) -> int:
        return len(self._rows)

    def read_trials(self, after: Position, through_ms: int, limit: int) -> Position:
        """Reads up to `limit` trials past `after`, without their rewards. Returns where it stopped."""
        rows = _page(self._connection, self._experiment, after, through_ms, limit)
        self._add(rows, np.ones((1, len(rows))))
        return (rows[-1][0], rows[-1][1]) if rows else after

    def read_trials_at(self, positions: Collection[Position]) -> None:
        for wanted in at_positions(trials, positions):
            rows = self._connection.execute(_TRIALS.where(wanted), {"id": self._experiment.id}).all()
            self._add(rows, np.ones((1, len(rows))))

    def read_rewards(self, span: Span, only: Condition | None = None, sign: int = 1) -> None:
        """Reads what the main metric's rewards add in the span, or just those for which `only` holds."""
        experiment = self._experiment
        rows, moments = read_gains(self._connection, experiment, experiment.metric, span, _COLUMNS, only)
        self._add(rows, sign * np.array(moments), span.age)

    def decoded(self) -> DecodedRows:
        decided_ms, _, strata, variants, allocation_ids, texts, own = zip(*self._rows, strict=True)
        origins = list(zip(self._ages, strata, variants, allocation_ids, own, strict=True))
        frames = as_frames(self._connection, self._experiment, origins, np.hstack(self._moments))
        return DecodedRows(np.array(decided_ms), attributes_in(self._experiment, texts), frames)

    def _add(self, rows: Sequence[Row], moments: Floats, age: int = 0) -> None:
        self._rows += rows
        self._ages += [age] * len(rows)
        self._moments.append(moments)


def read_sample(
    connection: Connection, experiment: Experiment, count: int, since_ms: int, size: int
) -> Contexts:
    """Returns the attributes of about `size` trials from `since_ms` on. The experiment has `count` in all."""
    last_ms, starts = last_time(connection, experiment), [end_of(since_ms - 1)]
    if first_time(connection, experiment, since_ms - 1, skip=size) is not None:
        starts = list(_spread(connection, experiment, count, since_ms, last_ms))
    pages = (_page(connection, experiment, after, last_ms, size // len(starts)) for after in starts)
    texts = {tuple(row[:2]): row[-2] for page in pages for row in page}  # pages may overlap
    return attributes_in(experiment, list(texts.values()))


def _spread(
    connection: Connection, experiment: Experiment, count: int, since_ms: int, last_ms: int
) -> Iterator[Position]:
    """Yields positions that are about the same number of trials apart, going by the curve of trials."""
    query = (
        select(*curve.c["trials", "at_ms"]).filter_by(experiment_id=experiment.id).order_by(curve.c.trials)
    )
    counts, times_ms = zip(*connection.execute(query).all(), (count, last_ms), strict=True)
    earlier = np.interp(since_ms, times_ms, counts, left=0)
    ranks = (np.arange(_SAMPLE_PLACES) + 0.5) / _SAMPLE_PLACES
    places_ms = np.maximum(np.interp(earlier + ranks * (count - earlier), counts, times_ms), since_ms)
    # Nonces are random, so these also spread the places among the trials of one millisecond.
    nonces = np.random.default_rng(0).permutation(ranks) * 2**63
    for time_ms, nonce in zip(places_ms, nonces, strict=True):
        yield first_time(connection, experiment, int(time_ms) - 1) or last_ms, int(nonce)


def _page(
    connection: Connection, experiment: Experiment, after: Position, through_ms: int, limit: int
) -> Sequence[Row]:
    parameters = {"id": experiment.id, "after_ms": after[0], "after_nonce": after[1]}
    return connection.execute(_PAGE, parameters | {"through_ms": through_ms, "limit": limit}).all()
