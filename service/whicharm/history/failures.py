"""Keeps one experiment's failed job from stopping any other work, and records it for the operator."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, Select, delete, func, insert, select

from whicharm.history.tables import experiments, job_failures

log = logging.getLogger(__name__)

JOBS = ("load", "recount", "judge", "weigh", "end", "purge")
_RETRY_MS = 30_000


@contextmanager
def isolated(
    connection: Connection, job: str, experiment_id: int, now_ms: int, outage: type[Exception]
) -> Iterator[None]:
    """Undoes the block's SQL if it raises anything but `outage`, and notes when to try the job again."""
    earlier = delete(job_failures).filter_by(experiment_id=experiment_id, job=job)
    try:
        with connection.begin_nested():
            yield
            connection.execute(earlier)
    except outage:
        raise
    except Exception as error:
        connection.execute(earlier)
        # Only its type, since the text could quote a user id.
        row = (experiment_id, job, now_ms + _RETRY_MS, type(error).__name__)
        connection.execute(insert(job_failures).values(row))
        name = connection.scalar(select(experiments.c.name).where(experiments.c.id == experiment_id))
        log.exception("The job %s failed for %s, and will be tried again", job, name or experiment_id)


def waiting(job: str, now_ms: object) -> Select[int]:
    """Selects the experiments for which it is too soon to try the job again."""
    columns = job_failures.c
    return select(columns.experiment_id).where(columns.job == job, columns.retry_at_ms > now_ms)


def count_by_job(connection: Connection) -> dict[str, int]:
    query = select(job_failures.c.job, func.count()).group_by(job_failures.c.job)
    return dict.fromkeys(JOBS, 0) | dict(connection.execute(query).all())


def described(connection: Connection) -> list[str]:
    query = select(func.coalesce(experiments.c.name, "a deleted experiment"), job_failures).select_from(
        job_failures.outerjoin(experiments, experiments.c.id == job_failures.c.experiment_id)
    )
    return [
        f"{row[0]}: the job `{row.job}` fails with {row.error}. The writer's log has the cause."
        for row in connection.execute(query)
    ]
