"""The work that follows once an experiment's events are stored. Each job goes in slices and fails alone."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Connection, Select, bindparam, select, union

from whicharm.history import advice, endings, experiments, failures, forgetting, maturing, recount, tables
from whicharm.history.database import Database, Lock, try_shard
from whicharm.live import loading
from whicharm.live.store import Store, Unavailable
from whicharm.model.clock import Clock
from whicharm.sync.shards import SLICE_SECONDS

# The shard's history is complete up to this time, so windows and endings go by it.
_COMPLETE_AT_MS = bindparam("complete_at_ms", type_=BigInteger)
_NOW_MS = bindparam("now_ms", type_=BigInteger)
_EXPERIMENTS_AT_ONCE = 100


class _Turn(NamedTuple):
    connection: Connection
    store: Store
    experiment_id: int
    complete_at_ms: int
    now_ms: int


class _Job(NamedTuple):
    name: str
    due: Select[int, int]  # the experiments that need it and their shards, the most urgent first
    run: Callable[[_Turn], None]
    # A routine job is due again and again. One experiment a pass bounds its cost however many are live.
    is_routine: bool = False


def _recount(turn: _Turn) -> None:
    recount.advance(turn.connection, experiments.get(turn.connection, turn.experiment_id))


def _judge(turn: _Turn) -> None:
    experiment = experiments.get(turn.connection, turn.experiment_id)
    if maturing.mature(turn.connection, experiment, turn.complete_at_ms):
        if experiment.definition.goal == "decide":
            advice.renew_soon(turn.connection, experiment)
        if experiment.definition.auto_conclude:
            endings.review_at(turn.connection, experiment, 1)


def _weigh(turn: _Turn) -> None:
    experiment = experiments.get(turn.connection, turn.experiment_id)
    loading.advise(turn.store, experiment, advice.renew(turn.connection, experiment, turn.now_ms))


def _end(turn: _Turn) -> None:
    endings.review(turn.connection, experiments.get(turn.connection, turn.experiment_id), turn.complete_at_ms)


def _purge(turn: _Turn) -> None:
    forgetting.purge(turn.connection, turn.experiment_id)


def _jobs() -> list[_Job]:
    progress, stored, recounts, deletions = (
        table.c for table in (tables.progress, tables.experiments, tables.recounts, tables.deletions)
    )
    of_progress, to_judge = (
        select(progress.experiment_id, progress.shard),
        progress.due_at_ms <= _COMPLETE_AT_MS,
    )
    to_weigh = of_progress.order_by(progress.advise_at_ms)
    jobs = [
        _Job("recount", select(recounts.experiment_id, recounts.shard), _recount),
        _Job(
            "judge",
            of_progress.where(
                to_judge, progress.experiment_id.not_in(select(recounts.experiment_id))
            ).order_by(progress.due_at_ms),
            _judge,
        ),
        _Job("weigh", to_weigh.where(progress.advise_at_ms == advice.SOON), _weigh),
        _Job("weigh", to_weigh.where(progress.advise_at_ms <= _NOW_MS), _weigh, is_routine=True),
        _Job(
            "end",
            # An ending waits for the verdict to take in every matured trial.
            select(stored.id, stored.shard).where(
                stored.review_at_ms <= _COMPLETE_AT_MS,
                stored.id.not_in(select(progress.experiment_id).where(to_judge)),
            ),
            _end,
        ),
        _Job("purge", select(deletions.experiment_id, deletions.shard), _purge),
    ]
    return [
        job._replace(
            due=job.due.where(job.due.selected_columns[0].not_in(failures.waiting(job.name, _NOW_MS)))
        )
        for job in jobs
    ]


_JOBS = _jobs()
_SHARDS_DUE = union(*(job.due.with_only_columns(job.due.selected_columns[1]).order_by(None) for job in _JOBS))
_DUE_IN_SHARD = [job.due.where(job.due.selected_columns[1] == bindparam("number")) for job in _JOBS]


class Jobs:
    def __init__(self, database: Database, store: Store, clock: Clock) -> None:
        self._database = database
        self._store = store
        self._clock = clock

    def shards_due(self, connection: Connection) -> set[int]:
        return set(
            connection.scalars(_SHARDS_DUE, dict.fromkeys(("now_ms", "complete_at_ms"), self._clock()))
        )

    def run(self, number: int, complete_at_ms: int, lock: Lock = try_shard, only: int | None = None) -> bool:
        """Gives each of a shard's jobs a slice, in one transaction. Says whether more is due."""
        now_ms, has_more = self._clock(), False
        times: dict[str, Any] = {"number": number, "now_ms": now_ms, "complete_at_ms": complete_at_ms}
        with self._database.writing() as connection:
            if lock(connection, number) is None:
                return False
            for job, due in zip(_JOBS, _DUE_IN_SHARD, strict=True):
                if only is not None:
                    due = due.where(due.selected_columns[0] == only)
                until = time.monotonic() + SLICE_SECONDS
                ids = connection.scalars(
                    due.limit(1 if job.is_routine else _EXPERIMENTS_AT_ONCE), times
                ).all()
                for experiment_id in ids:
                    with failures.isolated(connection, job.name, experiment_id, now_ms, Unavailable):
                        job.run(_Turn(connection, self._store, experiment_id, complete_at_ms, now_ms))
                    if time.monotonic() > until:
                        break
                if ids and not job.is_routine:
                    # An ending has yet to be published.
                    has_more |= job.run is _end or connection.scalar(due.limit(1), times) is not None
        return has_more
