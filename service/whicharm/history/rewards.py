"""Stores each metric's rewards, and reads them back by the trials that they belong to."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, Table, and_, case, func, select, tuple_

from whicharm.history import bulk, dead_letters
from whicharm.history.database import Connection
from whicharm.history.tables import rewards, trials
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric, Tally
from whicharm.model.trial import Cell, Position, Reward

_TRIALS_A_QUERY = 5000
_PAGE_REWARDS = 2000
_TRIAL_KEY = trials.primary_key.columns.keys()


class RewardedTrial(NamedTuple):
    position: Position
    cell: Cell
    rewards: list[Reward]

    def tally(self, metric: Metric) -> Tally:
        tally = Tally()
        for reward in self.rewards:
            is_late = metric.is_late(reward.decided_at_ms, reward.rewarded_at_ms)
            tally = tally.plus(reward.reward, reward.rewarded_at_ms, is_late=is_late)
        return tally


class RewardPage(NamedTuple):
    trials: list[RewardedTrial]
    last: Position | None  # the page's last trial, to go on from; None on the last page


def add_rewards(connection: Connection, metric: int, rows: Sequence[Reward]) -> Sequence[Reward]:
    """Inserts a metric's rewards and returns those that were new. A refused one becomes a dead letter."""
    by_row = {(reward[0], metric, *reward[1:]): reward for reward in rows}

    def refuse(row: bulk.Values, reason: str) -> None:
        dead_letters.add_row(connection, by_row[row], reason, metric)

    return [by_row[row] for row in bulk.insert_new(connection, rewards, list(by_row), refuse)]


def _of_metric(experiment: Experiment, metric: Metric) -> ColumnElement[bool]:
    return (rewards.c.experiment_id == experiment.id) & (rewards.c.metric == metric.position)


def read_page(
    connection: Connection, experiment: Experiment, metric: Metric, after: Position, pages: int = 1
) -> RewardPage:
    """Returns a page of the rewarded trials that follow `after`, each with all its rewards in the metric.

    A caller that reads several metrics together gives their number as `pages`, to get smaller pages.
    """
    order = rewards.c.decided_at_ms, rewards.c.nonce
    later = [_of_metric(experiment, metric), tuple_(*order) > after]
    end = select(*order).where(*later).order_by(*order).offset(_PAGE_REWARDS // pages).limit(1)
    last = next(((time_ms, nonce) for time_ms, nonce in connection.execute(end).all()), None)
    later += [tuple_(*order) <= last] if last else []
    fields = (rewards.c[name] for name in Reward._fields)
    query = select(*fields, trials.c.segment, trials.c.variant).join_from(rewards, trials)
    page: list[RewardedTrial] = []
    for *columns, stratum, variant in connection.execute(query.where(*later).order_by(*order)):
        reward = Reward(*columns)
        if not page or page[-1].position != reward.position:
            page.append(RewardedTrial(reward.position, (stratum, variant), []))
        page[-1].rewards.append(reward)
    return RewardPage(page, last)


def count_rewarded(
    connection: Connection, experiment: Experiment, metric: Metric, first_ms: int, last_ms: int
) -> dict[Cell, int]:
    """Returns how many trials decided in that period have a counted reward, by stratum and variant id."""
    counted = ~metric.is_late(rewards.c.decided_at_ms, rewards.c.rewarded_at_ms)
    period = rewards.c.decided_at_ms.between(first_ms, last_ms)
    # The query starts from the rewards, since most trials have none.
    rewarded = select(*(rewards.c[name] for name in _TRIAL_KEY)).distinct()
    keys = rewarded.where(_of_metric(experiment, metric), counted, period).subquery()
    joined = keys.join(trials, and_(*(keys.c[name] == trials.c[name] for name in _TRIAL_KEY)))
    cell = trials.c.segment, trials.c.variant
    rows = connection.execute(select(*cell, func.count()).select_from(joined).group_by(*cell))
    return {(stratum, variant): count for stratum, variant, count in rows}


def tallies_between(
    connection: Connection, experiment: Experiment, metric: Metric, first_ms: int, last_ms: int
) -> dict[Position, Tally]:
    period = rewards.c.decided_at_ms.between(first_ms, last_ms)
    return _tallies(connection, experiment, metric, period)


def tallies_at(
    connection: Connection, experiment: Experiment, metric: Metric, positions: Collection[Position]
) -> dict[Position, Tally]:
    tallies: dict[Position, Tally] = {}
    for wanted in at_positions(rewards, positions):
        tallies |= _tallies(connection, experiment, metric, wanted)
    return tallies


def at_positions(table: Table, positions: Collection[Position]) -> Iterator[ColumnElement[bool]]:
    """Yields conditions that together select these trials' rows, each short enough for one query."""
    ordered = sorted(positions)
    for start in range(0, len(ordered), _TRIALS_A_QUERY):
        times_ms, nonces = zip(*ordered[start : start + _TRIALS_A_QUERY], strict=True)
        # Adding 0 stops SQLite from trying every pair of a time and a nonce in the index.
        yield table.c.decided_at_ms.in_(set(times_ms)) & (table.c.nonce + 0).in_(nonces)


def _tallies(
    connection: Connection, experiment: Experiment, metric: Metric, condition: ColumnElement[bool]
) -> dict[Position, Tally]:
    """Returns each matching trial's tally, summed in SQL since a trial can have a thousand rewards."""
    position = rewards.c.decided_at_ms, rewards.c.nonce
    in_time = ~metric.is_late(rewards.c.decided_at_ms, rewards.c.rewarded_at_ms)
    query = select(
        *position,
        func.sum(case((in_time, rewards.c.reward))),
        func.max(case((in_time, rewards.c.rewarded_at_ms))),
        func.sum(case((~in_time, rewards.c.reward))),
        func.count(),
        func.count(case((~in_time, rewards.c.reward))),
    ).where(_of_metric(experiment, metric), condition)
    return {row[:2]: Tally(*row[2:]) for row in connection.execute(query.group_by(*position)).all()}
