"""Stores each metric's rewards, and reads them back by the trials that they belong to."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, FromClause, bindparam, case, delete, func, select

from whicharm.history import bulk, dead_letters
from whicharm.history.database import Condition, Connection
from whicharm.history.tables import rewards, trials
from whicharm.history.trials import at_positions, in_order, page_after, same_decision
from whicharm.model.clock import in_words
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
            tally = reward.added_to(tally, metric)
        return tally


class RewardPage(NamedTuple):
    trials: list[RewardedTrial]
    last: Position | None  # the page's last trial, to go on from; None on the last page


def is_counted(metric: Metric, table: FromClause = rewards) -> Condition:
    """Returns the condition that one of the metric's rewards counts, and is not late.

    `table` is the table of rewards or an alias of it. The condition is never null, so it can be negated.
    """
    occurred_at_ms = func.coalesce(table.c.occurred_at_ms, table.c.rewarded_at_ms)
    condition: Condition = metric.is_in_time(table.c.decided_at_ms, table.c.rewarded_at_ms, occurred_at_ms)
    return condition


def capped(metric: Metric, amount: ColumnElement[Any] = rewards.c.reward) -> ColumnElement[float]:
    """Returns `Metric.cap` in SQL: by default of one reward, as a mean caps it."""
    return case((amount < metric.low, metric.low), (amount > metric.high, metric.high), else_=amount)


def add_rewards(connection: Connection, metric: int, rows: Sequence[Reward]) -> Sequence[Reward]:
    """Inserts a metric's rewards and returns those that were new. A refused one becomes a dead letter."""
    by_row = {(reward[0], metric, *reward[1:]): reward for reward in rows}

    def refuse(row: bulk.Values, reason: str) -> None:
        dead_letters.add_row(connection, by_row[row], reason, metric)

    return [by_row[row] for row in bulk.insert_new(connection, rewards, list(by_row), refuse)]


def take_late(
    connection: Connection, experiment: Experiment, metric: Metric, successors: Collection[Reward]
) -> list[Reward]:
    """Deletes and returns the late rewards that have the same trial and event id as one of `successors`."""
    wanted, late = {reward.key for reward in successors}, in_metric(experiment, metric) & ~is_counted(metric)
    query = select(*(rewards.c[name] for name in Reward._fields)).where(late)
    pages = at_positions(rewards, {reward.position for reward in successors})
    stored = (Reward._make(row) for page in pages for row in connection.execute(query.where(page)))
    taken = [reward for reward in stored if reward.key in wanted]
    if taken:
        names = "decided_at_ms", "nonce", "event_id"
        is_row = (rewards.c[name] == bindparam(f"its_{name}") for name in names)
        keys = [{f"its_{name}": getattr(reward, name) for name in names} for reward in taken]
        connection.execute(delete(rewards).where(in_metric(experiment, metric), *is_row), keys)
    return taken


def in_metric(experiment: Experiment, metric: Metric) -> Condition:
    return (rewards.c.experiment_id == experiment.id) & (rewards.c.metric == metric.position)


def read_page(
    connection: Connection, experiment: Experiment, metric: Metric, after: Position, pages: int = 1
) -> RewardPage:
    """Returns a page of the rewarded trials that follow `after`, each with all its rewards in the metric.

    The page size is divided by `pages`: the number of metrics that the caller reads together.
    """
    of_metric = in_metric(experiment, metric)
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
    period = rewards.c.decided_at_ms.between(first_ms, last_ms)
    # The query starts from the rewards, since most trials have none.
    rewarded = select(rewards.c.experiment_id, *in_order(rewards)).distinct()
    keys = rewarded.where(in_metric(experiment, metric), is_counted(metric), period).subquery()
    cell = trials.c.segment, trials.c.variant
    query = select(*cell, func.count()).join_from(keys, trials, same_decision(keys, trials)).group_by(*cell)
    return {(stratum, variant): count for stratum, variant, count in connection.execute(query)}


def tallies_between(
    connection: Connection, experiment: Experiment, metric: Metric, first_ms: int, last_ms: int
) -> dict[Position, Tally]:
    period = rewards.c.decided_at_ms.between(first_ms, last_ms)
    return _tallies(connection, experiment, metric, period)


def latest_tallies(
    connection: Connection, experiment: Experiment, metric: Metric, last_ms: int, count: int
) -> dict[Position, Tally]:
    """Returns the tallies of the latest trials up to `last_ms` that hold `count` rewards, or else of all."""
    decided = rewards.c.decided_at_ms
    times = select(decided).where(in_metric(experiment, metric), decided <= last_ms)
    first_ms = connection.scalar(times.order_by(decided.desc()).offset(count - 1).limit(1)) or 0
    return tallies_between(connection, experiment, metric, first_ms, last_ms)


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
    counts, reward = is_counted(metric), rewards.c.reward
    columns: list[ColumnElement[Any]] = [
        func.sum(case((counts, reward))),
        func.max(case((counts, rewards.c.rewarded_at_ms))),
        func.count(case((counts, reward))),
        func.sum(case((~counts, reward))),
        func.count(case((~counts, reward))),
    ]
    if metric.is_mean:
        columns += [
            func.sum(case((counts, capped(metric)), else_=0.0)),
            func.count(case((counts & ~reward.between(metric.low, metric.high), reward))) > 0,
        ]
    query = select(*in_order(rewards), *columns).where(in_metric(experiment, metric), condition)
    return {row[:2]: Tally(*row[2:]) for row in connection.execute(query.group_by(*in_order(rewards))).all()}


def occurrences_between(
    connection: Connection, experiment: Experiment, metric: Metric, first_ms: int, last_ms: int
) -> dict[Position, int]:
    """Returns the latest `occurred_at` of each trial's counted rewards, or else of its late ones."""
    occurred = rewards.c.occurred_at_ms
    latest = func.coalesce(func.max(case((is_counted(metric), occurred))), func.max(occurred))
    wanted = rewards.c.decided_at_ms.between(first_ms, last_ms) & occurred.is_not(None)
    query = select(*in_order(rewards), latest).where(in_metric(experiment, metric), wanted)
    rows = connection.execute(query.group_by(*in_order(rewards)))
    return {(decided_at_ms, nonce): at_ms for decided_at_ms, nonce, at_ms in rows}


def amount_bounds(connection: Connection, experiment: Experiment, metric: Metric) -> tuple[float, ...]:
    """Returns the least and the most of what the range applies to, uncapped, or () if no reward counts.

    That is each counted reward, or under `sum` each trial's sum. It reads all the metric's rewards.
    """
    query = select(rewards.c.reward.label("amount"))
    if metric.aggregate == "sum":
        query = select(func.sum(rewards.c.reward).label("amount")).group_by(*in_order(rewards))
    amount = query.where(in_metric(experiment, metric), is_counted(metric)).subquery().c.amount
    least, most = connection.execute(select(func.min(amount), func.max(amount))).one()
    return () if least is None else (least, most)


def misfit(connection: Connection, experiment: Experiment, old: Metric, new: Metric) -> str | None:
    """Returns why the stored rewards do not allow `old` to be narrowed to `new`, as a clause, or None.

    "It" in the clause is the narrower setting. An end of the range that does not move in is no obstacle.
    """
    if old.outwaits(new):
        dropped = in_metric(experiment, old) & is_counted(old) & ~is_counted(new)
        delay_ms = func.max(rewards.c.rewarded_at_ms - rewards.c.decided_at_ms)
        if (longest_ms := connection.scalar(select(delay_ms).where(dropped))) is not None:
            return f"a counted reward that came {in_words(longest_ms / 1000)} after its trial lies outside it"
    if new.low > old.low or new.high < old.high:
        what = "a trial's counted sum" if new.aggregate == "sum" else "a counted reward"
        for amount in amount_bounds(connection, experiment, new):
            has_moved_in = new.low > old.low if amount < new.low else new.high < old.high
            if has_moved_in and new.is_outside(amount):
                return f"{what} of {amount:.15g} lies outside it"
    return None
