"""The latest rewards and contexts in outline, for health checks. An outline outlasts its rows.

It holds no amount and no attribute's value, so an erasure need not find it.
"""

from collections import defaultdict
from typing import NamedTuple

from msgspec import Struct, msgpack
from sqlalchemy import delete, insert, select

from whicharm.history import contexts, rewards
from whicharm.history.database import Connection
from whicharm.history.tables import pruned_latest
from whicharm.inference.turnout import LATEST_CALLS
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric, Tally

# So many of the latest rewards tell whether a fault has ended.
_LATEST_REWARDS = 200

_Names = dict[str, bool | None]  # a context's names, each with True, or None if it had no value


class RewardCounts(NamedTuple):
    """What some trials have had in one metric."""

    rewards: int = 0
    late_rewards: int = 0
    rewarded: int = 0  # trials with a counted reward
    capped: int = 0  # those of them whose sum, or mean, lies outside the range


class _Outline(Struct):
    """The latest pruned rows. Each list has times and what was decided then, the latest first."""

    rewards: dict[int, list[tuple[int, RewardCounts]]] = {}  # by the metric's position
    contexts: list[tuple[int, _Names | None]] = []  # None for an erased one


def read_rewards(
    connection: Connection, experiment: Experiment, metric: Metric, last_ms: int
) -> RewardCounts:
    """Counts the latest rewards of the trials up to `last_ms`. All counts are 0 if there are too few."""
    by_time = (counts for _, counts in _rewards(connection, experiment, metric, last_ms))
    counts = RewardCounts(*map(sum, zip(*by_time, strict=True)))
    return counts if counts.rewards >= _LATEST_REWARDS else RewardCounts()


def read_contexts(connection: Connection, experiment: Experiment, first_ms: int) -> list[_Names]:
    """Returns the names in the contexts of the latest decisions since that time, exposed or not."""
    listed = _contexts(connection, experiment, contexts.END[0])
    return [names for at_ms, names in listed if at_ms >= first_ms and names is not None]


def keep_outline(connection: Connection, experiment: Experiment, through_ms: int) -> None:
    """Stores the outline of the latest rows up to that time, before they are pruned."""
    outline = _Outline(
        {each.position: _rewards(connection, experiment, each, through_ms) for each in experiment.metrics},
        _contexts(connection, experiment, through_ms),
    )
    connection.execute(delete(pruned_latest).filter_by(experiment_id=experiment.id))
    connection.execute(insert(pruned_latest).values((experiment.id, msgpack.encode(outline))))


def _rewards(
    connection: Connection, experiment: Experiment, metric: Metric, last_ms: int
) -> list[tuple[int, RewardCounts]]:
    by_time = defaultdict(list)
    tallies = rewards.latest_tallies(connection, experiment, metric, last_ms, _LATEST_REWARDS)
    for (at_ms, _), tally in tallies.items():
        by_time[at_ms].append(tally)
    listed = [(at_ms, _counts(metric, by_time[at_ms])) for at_ms in sorted(by_time, reverse=True)]
    wanted = _LATEST_REWARDS - sum(counts.rewards for _, counts in listed)
    for at_ms, counts in _read(connection, experiment).rewards.get(metric.position, ()):
        if wanted > 0 and at_ms <= last_ms:
            listed.append((at_ms, counts))
            wanted -= counts.rewards
    return listed


def _counts(metric: Metric, tallies: list[Tally]) -> RewardCounts:
    values = [each.reward / (metric.events(each) or 1) for each in tallies if each.reward is not None]
    return RewardCounts(
        sum(each.rewards for each in tallies),
        sum(each.late_rewards for each in tallies),
        len(values),
        sum(metric.cap(value) != value for value in values),
    )


def _contexts(
    connection: Connection, experiment: Experiment, last_ms: int
) -> list[tuple[int, _Names | None]]:
    listed: list[tuple[int, _Names | None]] = [
        (at_ms, None if sent is None else {name: sent[name] is not None or None for name in sent})
        for at_ms, sent in contexts.latest(connection, experiment, last_ms, LATEST_CALLS)
    ]
    if len(listed) < LATEST_CALLS:
        listed += _read(connection, experiment).contexts
    return listed[:LATEST_CALLS]


def _read(connection: Connection, experiment: Experiment) -> _Outline:
    stored = connection.scalar(select(pruned_latest.c.outline).filter_by(experiment_id=experiment.id))
    return msgpack.decode(stored, type=_Outline) if stored else _Outline()
