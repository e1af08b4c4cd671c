"""Reads trials with their rewards, in order of time and a page at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, func, select, tuple_

from whicharm.history import rewards
from whicharm.history.rewards import Position
from whicharm.history.tables import allocations as stored_allocations
from whicharm.history.tables import trials
from whicharm.model import allocations
from whicharm.model.experiment import Experiment
from whicharm.model.ids import ASSIGNMENT
from whicharm.policies import Floats

PAGE_TRIALS = 2000

START: Position = (-1, 0)
_LAST_NONCE = 2**63 - 1


class Record(NamedTuple):
    decided_at_ms: int
    nonce: int
    variant: int
    segment: int
    probability: float
    allocation_id: int
    user_id: str | None
    reward: float | None = None  # in the user's units, and only if it counts
    rewarded_at_ms: int | None = None
    late_reward: float | None = None

    @property
    def position(self) -> Position:
        return self.decided_at_ms, self.nonce

    @property
    def assignment(self) -> bytes:
        return ASSIGNMENT.pack(self.variant, self.segment, self.decided_at_ms, self.nonce, self.probability)


def end_of(time_ms: int) -> Position:
    return time_ms, _LAST_NONCE


def page(
    connection: Connection, experiment: Experiment, after: Position, through_ms: int, limit: int = PAGE_TRIALS
) -> list[Record]:
    if not (rows := _rows(connection, experiment, after, through_ms, limit)):
        return []
    tallies = rewards.tallies_between(connection, experiment, rows[0][0], rows[-1][0])
    return [Record(*row, *tallies.get(row[:2], ())[:3]) for row in rows]


def page_without_rewards(connection: Connection, experiment: Experiment, after: Position) -> list[Record]:
    return [Record(*row) for row in _rows(connection, experiment, after, _LAST_NONCE, PAGE_TRIALS)]


def _rows(
    connection: Connection, experiment: Experiment, after: Position, through_ms: int, limit: int
) -> Sequence[Any]:
    query = _trials_of(experiment).where(
        tuple_(trials.c.decided_at_ms, trials.c.nonce) > after, trials.c.decided_at_ms <= through_ms
    )
    return connection.execute(query.order_by(trials.c.decided_at_ms, trials.c.nonce).limit(limit)).all()


def pages(
    connection: Connection, experiment: Experiment, after: Position = START, through_ms: int = _LAST_NONCE
) -> Iterator[list[Record]]:
    while found := page(connection, experiment, after, through_ms):
        yield found
        after = found[-1].position


def first_time(connection: Connection, experiment: Experiment, after_ms: int = -1) -> int | None:
    later = (trials.c.experiment_id == experiment.id, trials.c.decided_at_ms > after_ms)
    first: int | None = connection.scalar(select(func.min(trials.c.decided_at_ms)).where(*later))
    return first


def last_time(connection: Connection, experiment: Experiment) -> int:
    """0 if there are no trials."""
    query = select(func.max(trials.c.decided_at_ms)).where(trials.c.experiment_id == experiment.id)
    return connection.scalar(query) or 0


def of_user(connection: Connection, experiment: Experiment, user_id: str) -> Record | None:
    row = connection.execute(_trials_of(experiment).where(trials.c.user_id == user_id)).first()
    return None if row is None else Record(*row)


def allocations_of(
    connection: Connection, experiment: Experiment, records: list[Record]
) -> dict[int, Floats]:
    """Each is as long as the list of variants was at its time."""
    ids = {record.allocation_id for record in records}
    query = select(stored_allocations).filter_by(experiment_id=experiment.id)
    rows = connection.execute(query.where(stored_allocations.c.id.in_(ids)))
    return {row.id: allocations.decode(row.probabilities) for row in rows}


def _trials_of(experiment: Experiment) -> Select[*tuple[Any, ...]]:
    return select(*list(trials.columns)[1:]).where(trials.c.experiment_id == experiment.id)
