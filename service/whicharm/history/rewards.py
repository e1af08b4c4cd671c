"""Reads rewards back, by the trials that they belong to."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, select

from whicharm.history.tables import rewards
from whicharm.model.experiment import Experiment
from whicharm.model.tally import Tally

Position = tuple[int, int]  # a trial's time and nonce

_TIMES_A_QUERY = 5000


class Reward(NamedTuple):
    """A row of the table."""

    experiment_id: int
    decided_at_ms: int
    nonce: int
    event_id: str
    rewarded_at_ms: int
    reward: float

    @property
    def position(self) -> Position:
        return self.decided_at_ms, self.nonce

    def added_to(self, tally: Tally, experiment: Experiment) -> Tally:
        return tally.plus(self.reward, self.rewarded_at_ms, self.decided_at_ms + experiment.window_ms)


def between(connection: Connection, experiment: Experiment, first_ms: int, last_ms: int) -> list[Reward]:
    return _where(connection, experiment, rewards.c.decided_at_ms.between(first_ms, last_ms))


def at_times(connection: Connection, experiment: Experiment, times_ms: Collection[int]) -> Iterable[Reward]:
    ordered: Sequence[int] = sorted(times_ms)
    for start in range(0, len(ordered), _TIMES_A_QUERY):
        yield from _where(
            connection, experiment, rewards.c.decided_at_ms.in_(ordered[start : start + _TIMES_A_QUERY])
        )


def tallies(experiment: Experiment, found: Iterable[Reward]) -> defaultdict[Position, Tally]:
    by_trial: defaultdict[Position, Tally] = defaultdict(Tally)
    for each in found:
        by_trial[each.position] = each.added_to(by_trial[each.position], experiment)
    return by_trial


def _where(connection: Connection, experiment: Experiment, condition: ColumnElement[bool]) -> list[Reward]:
    query = select(rewards).where(rewards.c.experiment_id == experiment.id, condition)
    return [Reward(*row) for row in connection.execute(query).all()]
