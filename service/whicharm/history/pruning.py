"""Deletes an experiment's oldest rows, and keeps the counts and users that must outlast them."""

from collections.abc import Sequence

from sqlalchemy import Table, delete, func, insert, select, tuple_

from whicharm.history import bulk, dead_letters, tables
from whicharm.history.database import Connection
from whicharm.history.rewards import count_rewarded, in_metric
from whicharm.history.tables import allocations, pruned_totals, rewards, sticky_users, trials
from whicharm.history.trials import START, count_between, first_time, last_time, page_after
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Trial

_ROWS_AT_ONCE = 2000


def end_of_slice(connection: Connection, experiment: Experiment, limit_ms: int) -> int:
    """Returns the time of the last trial to prune in one step, which is `limit_ms` at most."""
    ends_ms = [limit_ms, first_time(connection, experiment, skip=_ROWS_AT_ONCE) or limit_ms]
    for metric in experiment.metrics:
        if end := page_after(connection, rewards, in_metric(experiment, metric), START, _ROWS_AT_ONCE)[1]:
            ends_ms.append(end[0])
    return last_time(connection, experiment, min(ends_ms))


def first_straggler_ms(connection: Connection, experiment: Experiment) -> int | None:
    """Returns the time of the first trial that waits, or has a reward that waits, as a straggler."""
    firsts_ms = (
        connection.scalar(select(func.min(table.c.decided_at_ms)).filter_by(experiment_id=experiment.id))
        for table in (tables.stragglers, tables.breakdown_stragglers)
    )
    return min(filter(None, firsts_ms), default=None)


def add_totals(connection: Connection, experiment: Experiment, through_ms: int) -> None:
    """Adds the stored trials up to that time to `pruned_totals`."""
    rows = []
    for metric in experiment.metrics:
        period = metric.since_ms, through_ms
        rewarded = count_rewarded(connection, experiment, metric, *period)
        for cell, count in count_between(connection, experiment, *period).items():
            rows.append((experiment.id, metric.position, *cell, count, count - rewarded.get(cell, 0)))
    bulk.insert_or_add(connection, pruned_totals, rows)


def keep_users(connection: Connection, experiment: Experiment, through_ms: int) -> list[int]:
    """Copies users' trials up to that time to `sticky_users`. Returns the other exposed trials' nonces."""
    own = trials.c.experiment_id == experiment.id, trials.c.decided_at_ms <= through_ms
    of_users = select(trials).where(*own, trials.c.user_id.is_not(None))
    connection.execute(insert(sticky_users).from_select(trials.c.keys(), of_users))
    exposed = select(trials.c.nonce).where(*own, trials.c.user_id.is_(None), trials.c.deferred.is_not(None))
    return list(connection.scalars(exposed))


def delete_trials(connection: Connection, experiment: Experiment, through_ms: int) -> None:
    """Deletes the trials up to that time, with their rewards, predictions and contexts."""
    for table in (rewards, tables.predictions, tables.contexts, trials):
        old = delete(table).filter_by(experiment_id=experiment.id).where(table.c.decided_at_ms <= through_ms)
        if "metric" in table.c:  # listed, so that the key's index serves
            old = old.where(table.c.metric.in_(range(len(experiment.metrics))))
        connection.execute(old)


def delete_allocations(connection: Connection, experiment: Experiment, through_ms: int) -> bool:
    """Deletes some of the allocations last used up to that time. Returns whether more may be left."""
    return _delete_some(connection, experiment, allocations, ("used_at_ms",), through_ms)


def delete_users(connection: Connection, experiment: Experiment, through_ms: int) -> bool:
    """Deletes some of what is kept of users up to that time. Returns whether more may be left."""
    return any(
        _delete_some(connection, experiment, table, ("decided_at_ms", "nonce"), through_ms)
        for table in (sticky_users, tables.crossings)
    )


def _delete_some(
    connection: Connection, experiment: Experiment, table: Table, order: tuple[str, ...], through_ms: int
) -> bool:
    """Deletes a page of rows. `order` names the columns of an index, of which the first is a time."""
    columns = [table.c[name] for name in order]
    old = (table.c.experiment_id == experiment.id) & (columns[0] <= through_ms)
    last = connection.execute(select(*columns).where(old).order_by(*columns).offset(_ROWS_AT_ONCE).limit(1))
    if end := last.first():
        old &= tuple_(*columns) <= tuple(end)
    connection.execute(delete(table).where(old))
    return end is not None


def without_second_trials(connection: Connection, new: Sequence[Trial]) -> list[Trial]:
    """Dead-letters the new trials of users who have a pruned one, and returns the rest.

    The unique index on `trials` does the same for users whose first trial is still there.
    """
    query, ids = select(*sticky_users.c["experiment_id", "user_id"]), {each.user_id for each in new} - {None}
    known = set(map(tuple, bulk.with_any(connection, query, sticky_users.c.user_id, ids)))
    firsts = []
    for trial in new:
        if (trial.experiment_id, trial.user_id) in known:
            dead_letters.add_row(connection, trial, "its user has a pruned trial")
        else:
            firsts.append(trial)
    return firsts
