"""Finds the experiments that are due for each job, and records the jobs that fail."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import BigInteger, ColumnElement, Select, bindparam, delete, func, insert, select, union

from whicharm.history import bulk, tables
from whicharm.history.database import Condition, Connection
from whicharm.history.tables import experiments, job_failures, job_requests
from whicharm.model.experiment import Experiment, shard_of_id

log = logging.getLogger(__name__)

# No pause exceeds this. So a pause that ends far later was set while a clock was ahead, and is ignored.
LONGEST_PAUSE_MS = 300_000
PRUNE_PAUSE_MS = 3_600_000  # the one exception
_RETRY_MS = 30_000
# The shard's history is complete up to this time, so windows and endings are measured against it.
_COMPLETE_AT_MS = bindparam("complete_at_ms", type_=BigInteger)
_NOW_MS = bindparam("now_ms", type_=BigInteger)


def has_ended(pause_until_ms: ColumnElement[int], now_ms: ColumnElement[int] | int) -> Condition:
    return (pause_until_ms <= now_ms) | (pause_until_ms > now_ms + 2 * LONGEST_PAUSE_MS)


def _is_complete(pause_until_ms: ColumnElement[int]) -> Condition:
    """Like `has_ended`, but the history must also be complete up to the end of the pause."""
    return (pause_until_ms <= _COMPLETE_AT_MS) | (pause_until_ms > _NOW_MS + 2 * LONGEST_PAUSE_MS)


def _failed_lately(job: str) -> Select[int]:
    return select(job_failures.c.experiment_id).where(
        job_failures.c.job == job, ~has_ended(job_failures.c.retry_at_ms, _NOW_MS)
    )


def _requested(job: str) -> Select[int, int]:
    return select(job_requests.c.experiment_id, job_requests.c.shard).where(job_requests.c.job == job)


def _ids(query: Select[int, int]) -> Select[int]:
    return query.with_only_columns(query.selected_columns[0]).correlate(None)


def _due_queries() -> dict[tuple[str, bool], Select[int, int]]:
    """Returns queries for the due (experiment id, shard), keyed by (job, is_routine).

    A routine run is a `weigh` or a `compare` that is due by its schedule, not by a request.
    """
    progress, recounts, deletions = tables.progress.c, tables.recounts.c, tables.deletions.c
    in_progress = select(progress.experiment_id, progress.shard)
    all_experiments = select(experiments.c.id, experiments.c.shard)
    to_recount = select(recounts.experiment_id, recounts.shard)
    to_judge = in_progress.where(progress.due_at_ms <= _COMPLETE_AT_MS)
    to_weigh = in_progress.where(has_ended(progress.weigh_at_ms, _NOW_MS))
    to_review = all_experiments.where(experiments.c.review_at_ms <= _COMPLETE_AT_MS)
    to_end = all_experiments.where(experiments.c.id.in_(union(_ids(to_review), _ids(_requested("end")))))
    is_counted = progress.experiment_id.not_in(_ids(to_recount))
    to_compare = in_progress.where(_COMPLETE_AT_MS > 0, _is_complete(progress.compare_at_ms))
    due_guards = union(_ids(in_progress.where(_is_complete(progress.guard_at_ms))), _ids(_requested("guard")))
    to_guard = in_progress.where(_COMPLETE_AT_MS > 0, progress.experiment_id.in_(due_guards))
    to_catch_up = _requested("compare").where(_COMPLETE_AT_MS > 0)
    recaps = tables.recaps.c
    is_from_the_future = recaps.as_of_ms > _NOW_MS + 2 * LONGEST_PAUSE_MS
    to_recap = select(recaps.experiment_id, recaps.shard).where(
        (recaps.due_at_ms <= _NOW_MS) | is_from_the_future
    )
    to_prune = in_progress.where(
        (progress.prune_at_ms <= _COMPLETE_AT_MS) | (progress.prune_at_ms > _NOW_MS + 2 * PRUNE_PAUSE_MS),
        progress.experiment_id.not_in(_ids(_requested("break_down"))),
    )
    unsettled = union(*map(_ids, (to_recount, to_judge, to_compare, to_catch_up, to_guard)))

    def once_settled(due: Select[int, int]) -> Select[int, int]:
        """Holds a job back until the stream has been drained, and no job that changes results is due."""
        return due.where(_COMPLETE_AT_MS > 0, due.selected_columns[0].not_in(unsettled))

    queries = {
        ("recount", False): to_recount.distinct(),
        ("judge", False): to_judge.where(is_counted).order_by(progress.due_at_ms),
        ("compare", False): to_catch_up,
        ("compare", True): to_compare.order_by(progress.compare_at_ms),
        ("weigh", False): _requested("weigh"),
        ("weigh", True): to_weigh.order_by(progress.weigh_at_ms),
        ("guard", False): to_guard,
        ("announce", False): once_settled(_requested("announce")),
        ("end", False): once_settled(to_end),
        ("break_down", False): _requested("break_down"),
        ("recap", False): to_recap.order_by(recaps.due_at_ms),
        ("sweep", False): in_progress.where(progress.sweep_at_ms <= _COMPLETE_AT_MS),
        ("prune", False): once_settled(to_prune).order_by(progress.prune_at_ms),
        ("purge", False): select(deletions.experiment_id, deletions.shard),
    }
    return {
        (job, is_routine): due.where(due.selected_columns[0].not_in(_failed_lately(job)))
        for (job, is_routine), due in queries.items()
    }


_DUE = _due_queries()
_DUE_IN_SHARD = {key: due.where(due.selected_columns[1] == bindparam("number")) for key, due in _DUE.items()}
_SHARDS_DUE = {
    prunes: union(
        *(
            due.with_only_columns(due.selected_columns[1], bindparam(None, value=is_routine)).order_by(None)
            for (job, is_routine), due in _DUE.items()
            if prunes or job != "prune"
        )
    )
    for prunes in (False, True)
}


def request(connection: Connection, experiment: Experiment, job: str) -> None:
    """Makes a job that runs on request due, until it calls `clear_request`."""
    request_by_id(connection, experiment.id, job)


def request_by_id(connection: Connection, experiment_id: int, job: str) -> None:
    bulk.insert_or_skip(connection, job_requests, [(experiment_id, job, shard_of_id(experiment_id))])


def clear_request(connection: Connection, experiment: Experiment, job: str) -> bool:
    """Withdraws any request for the job, and returns whether there was one."""
    return (
        connection.execute(delete(job_requests).filter_by(experiment_id=experiment.id, job=job)).rowcount > 0
    )


def shards_due(connection: Connection, now_ms: int, prunes: bool) -> tuple[set[int], set[int]]:
    """Returns the shards that are due for any job, and those due for more than a routine one."""
    rows = connection.execute(_SHARDS_DUE[prunes], {"now_ms": now_ms, "complete_at_ms": now_ms}).all()
    return {shard for shard, _ in rows}, {shard for shard, is_routine in rows if not is_routine}


def experiments_due(
    connection: Connection, job: str, is_routine: bool, limit: int, only: int | None, **moment: int
) -> list[int]:
    """Returns the ids of a shard's experiments that are due for a job. `only` limits them to that one id.

    `moment` has the query's parameters: `number` (the shard), `now_ms` and `complete_at_ms`.
    """
    due = _DUE_IN_SHARD[job, is_routine]
    if only is not None:
        due = due.where(due.selected_columns[0] == only)
    return list(connection.scalars(due.limit(limit), moment))


def failed_lately(connection: Connection, job: str, now_ms: int) -> set[int]:
    """Returns the ids of the experiments on which the job failed too recently to be retried."""
    return set(connection.scalars(_failed_lately(job), {"now_ms": now_ms}))


@contextmanager
def isolated(
    connection: Connection, job: str, experiment_id: int, now_ms: int, outage: type[Exception]
) -> Iterator[None]:
    """Runs a block in a savepoint. If it fails, logs the error and records when to retry the job.

    An exception of the type `outage` is instead raised to the caller.
    """
    earlier = delete(job_failures).filter_by(experiment_id=experiment_id, job=job)
    try:
        with connection.begin_nested():
            yield
            connection.execute(earlier)
    except outage:
        raise
    except Exception as error:
        connection.execute(earlier)
        # Only the error's type is stored, since its text could quote a user id.
        row = (experiment_id, job, now_ms + _RETRY_MS, type(error).__name__)
        connection.execute(insert(job_failures).values(row))
        name = connection.scalar(select(experiments.c.name).where(experiments.c.id == experiment_id))
        log.exception("The job %s failed for %s, and will be tried again", job, name or experiment_id)


def count_failures(connection: Connection) -> dict[str, int]:
    """Returns, by job, the number of experiments on which the job's last run failed."""
    query = select(job_failures.c.job, func.count()).group_by(job_failures.c.job)
    names = "load", "fit", *(job for job, _ in _DUE)
    return dict.fromkeys(names, 0) | dict(connection.execute(query).all())


def read_failures(connection: Connection) -> list[tuple[str | None, str, str]]:
    """Returns (experiment's name or None if deleted, job, exception's type) for each failing job."""
    joined = job_failures.outerjoin(experiments, experiments.c.id == job_failures.c.experiment_id)
    query = select(experiments.c.name, job_failures.c.job, job_failures.c.error).select_from(joined)
    return [(name, job, error) for name, job, error in connection.execute(query)]
