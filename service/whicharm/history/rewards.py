"""Stores rewards, and reads them back by the trials that they belong to."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from sqlalchemy import ColumnElement, Table, case, func, select, tuple_

from whicharm.history import bulk, dead_letters
from whicharm.history.database import Connection
from whicharm.history.tables import rewards, trials
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Tally
from whicharm.model.trial import Cell, Position, Reward

_TRIALS_A_QUERY = 5000
_PAGE_REWARDS = 2000
_POSITION = rewards.c.decided_at_ms, rewards.c.nonce


class RewardedTrial(NamedTuple):
    position: Position
    cell: Cell
    rewards: list[Reward]

    def tally(self, window_ms: int) -> Tally:
        tally = Tally()
        for reward in self.rewards:
            tally = reward.added_to(tally, window_ms)
        return tally


def add_rewards(connection: Connection, rows: Sequence[Reward]) -> Sequence[Reward]:
    """Inserts rewards and returns the new ones. Those that SQL refuses become dead letters."""
    return bulk.insert_new(connection, rewards, rows, partial(dead_letters.add_row, connection))


def read_page(connection: Connection, experiment: Experiment, after: Position) -> list[RewardedTrial]:
    """Returns the next trials that have rewards, each with all of them."""
    later = [rewards.c.experiment_id == experiment.id, tuple_(*_POSITION) > after]
    last = select(*_POSITION).where(*later).order_by(*_POSITION).offset(_PAGE_REWARDS).limit(1)
    later += [tuple_(*_POSITION) <= tuple(position) for position in connection.execute(last)]
    query = select(rewards, trials.c.segment, trials.c.variant).join(trials).where(*later)
    page: list[RewardedTrial] = []
    for *columns, segment, variant in connection.execute(query.order_by(*_POSITION)):
        reward = Reward(*columns)
        if not page or page[-1].position != reward.position:
            page.append(RewardedTrial(reward.position, (segment, variant), []))
        page[-1].rewards.append(reward)
    return page


def is_last(page: list[RewardedTrial]) -> bool:
    return sum(len(trial.rewards) for trial in page) <= _PAGE_REWARDS


def tallies_between(
    connection: Connection, experiment: Experiment, first_ms: int, last_ms: int
) -> dict[Position, Tally]:
    period = rewards.c.decided_at_ms.between(first_ms, last_ms)
    return _tallies(connection, experiment, experiment.metric.window_ms, period)


def tallies_at(
    connection: Connection, experiment: Experiment, window_ms: int, positions: Collection[Position]
) -> dict[Position, Tally]:
    tallies: dict[Position, Tally] = {}
    for wanted in at_positions(rewards, positions):
        tallies |= _tallies(connection, experiment, window_ms, wanted)
    return tallies


def at_positions(table: Table, positions: Collection[Position]) -> Iterator[ColumnElement[bool]]:
    """Yields conditions that together select these trials' rows, each short enough for one query."""
    ordered = sorted(positions)
    for start in range(0, len(ordered), _TRIALS_A_QUERY):
        times_ms, nonces = zip(*ordered[start : start + _TRIALS_A_QUERY], strict=True)
        # Adding 0 keeps SQLite from looking up every time with every nonce.
        yield table.c.decided_at_ms.in_(set(times_ms)) & (table.c.nonce + 0).in_(nonces)


def _tallies(
    connection: Connection, experiment: Experiment, window_ms: int, condition: ColumnElement[bool]
) -> dict[Position, Tally]:
    """Returns each matching trial's tally, summed in SQL since a trial can have a thousand rewards."""
    in_time = rewards.c.rewarded_at_ms <= rewards.c.decided_at_ms + window_ms
    query = select(
        *_POSITION,
        func.sum(case((in_time, rewards.c.reward))),
        func.max(case((in_time, rewards.c.rewarded_at_ms))),
        func.sum(case((~in_time, rewards.c.reward))),
        func.count(),
    ).where(rewards.c.experiment_id == experiment.id, condition)
    return {row[:2]: Tally(*row[2:]) for row in connection.execute(query.group_by(*_POSITION)).all()}
