"""Stores each metric's rewards, and reads them back by the trials that they belong to."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import case, func, select

from whicharm.history import bulk, dead_letters
from whicharm.history.database import Condition, Connection
from whicharm.history.tables import rewards, trials
from whicharm.history.trials import at_positions, in_order, page_after, same_decision
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric, Tally
from whicharm.model.trial import Cell, Position, Reward

_PAGE_REWARDS = 2000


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


def _of_metric(experiment: Experiment, metric: Metric) -> Condition:
    return (rewards.c.experiment_id == experiment.id) & (rewards.c.metric == metric.position)


def read_page(
    connection: Connection, experiment: Experiment, metric: Metric, after: Position, pages: int = 1
) -> RewardPage:
    """Returns a page of the rewarded trials that follow `after`, each with all its rewards in the metric.

    The page size is divided by `pages`: the number of metrics that the caller reads together.
    """
    of_metric = _of_metric(experiment, metric)
    in_page, last = page_after(connection, rewards, of_metric, after, _PAGE_REWARDS // pages)
    fields = (rewards.c[name] for name in Reward._fields)
    query = select(*fields, trials.c.segment, trials.c.variant).join_from(rewards, trials)
    page: list[RewardedTrial] = []
    for *columns, stratum, variant in connection.execute(query.where(in_page).order_by(*in_order(rewards))):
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
    rewarded = select(rewards.c.experiment_id, *in_order(rewards)).distinct()
    keys = rewarded.where(_of_metric(experiment, metric), counted, period).subquery()
    cell = trials.c.segment, trials.c.variant
    query = select(*cell, func.count()).join_from(keys, trials, same_decision(keys, trials)).group_by(*cell)
    return {(stratum, variant): count for stratum, variant, count in connection.execute(query)}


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


def _tallies(
    connection: Connection, experiment: Experiment, metric: Metric, condition: Condition
) -> dict[Position, Tally]:
    """Returns each matching trial's tally, summed in SQL since a trial can have a thousand rewards."""
    in_time = ~metric.is_late(rewards.c.decided_at_ms, rewards.c.rewarded_at_ms)
    query = select(
        *in_order(rewards),
        func.sum(case((in_time, rewards.c.reward))),
        func.max(case((in_time, rewards.c.rewarded_at_ms))),
        func.sum(case((~in_time, rewards.c.reward))),
        func.count(),
        func.count(case((~in_time, rewards.c.reward))),
    ).where(_of_metric(experiment, metric), condition)
    return {row[:2]: Tally(*row[2:]) for row in connection.execute(query.group_by(*in_order(rewards))).all()}
