"""Runs the background jobs in short slices. A job that fails for one experiment does not stop the others."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from whicharm.history import experiments, jobs
from whicharm.history.database import Database
from whicharm.history.shards import Lock, try_shard
from whicharm.live.store import Store, Unavailable
from whicharm.model.clock import Clock
from whicharm.writer.jobs import Turn
from whicharm.writer.jobs.break_down import break_down
from whicharm.writer.jobs.compare import compare
from whicharm.writer.jobs.end import end
from whicharm.writer.jobs.guard import guard
from whicharm.writer.jobs.judge import judge
from whicharm.writer.jobs.prune import prune
from whicharm.writer.jobs.recap import recap
from whicharm.writer.jobs.recount import recount
from whicharm.writer.jobs.sweep import sweep
from whicharm.writer.jobs.weigh import weigh
from whicharm.writer.notices import announce
from whicharm.writer.shards import SLICE_SECONDS

_EXPERIMENTS_AT_ONCE = 100


class Job(NamedTuple):
    name: str  # `history.jobs` has a query under this name, for the experiments that are due
    run: Callable[[Turn], None]
    # A routine job is always due again, so it takes one experiment per pass to bound its cost.
    is_routine: bool = False
    # Whether the writer must run another round at once, to publish a changed definition or store an event.
    needs_next_round: bool = False


JOBS = (
    Job("recount", recount),
    Job("judge", judge),
    Job("compare", compare),  # on request
    Job("compare", compare, is_routine=True),
    Job("weigh", weigh),  # on request
    Job("weigh", weigh, is_routine=True),
    Job("guard", guard, needs_next_round=True),
    Job("break_down", break_down),
    Job("announce", announce),
    Job("end", end, needs_next_round=True),
    Job("recap", recap),
    Job("sweep", sweep, needs_next_round=True),
    Job("prune", prune),
    Job("purge", lambda turn: experiments.purge(turn.connection, turn.experiment_id)),
)


class JobRunner:
    def __init__(
        self, database: Database, store: Store, clock: Clock, retain_days: int | None = None
    ) -> None:
        self._database = database
        self._store = store
        self._clock = clock
        self._retain_ms = retain_days and retain_days * 86_400_000
        self.prunes = retain_days is not None

    def run(
        self,
        number: int,
        complete_at_ms: int,
        lock: Lock = try_shard,
        only: int | None = None,
        routine_can_wait: bool = False,
    ) -> bool:
        """Runs each job briefly on the due experiments of shard `number`. Returns whether more work is due.

        SQL has all the shard's events before `complete_at_ms`. `only` limits the work to one experiment id.
        With `routine_can_wait`, routine jobs do not count as more work.
        """
        now_ms, has_more = self._clock(), False
        moment = {"number": number, "now_ms": now_ms, "complete_at_ms": complete_at_ms}
        with self._database.writing() as connection:
            if lock(connection, number) is None:
                return False
            for job in JOBS:
                if job.name == "prune" and not self.prunes:
                    continue
                due = partial(jobs.experiments_due, connection, job.name, job.is_routine, only=only, **moment)
                ids = due(limit=1 if job.is_routine else _EXPERIMENTS_AT_ONCE)
                until = time.monotonic() + SLICE_SECONDS
                for experiment_id in ids:
                    with jobs.isolated(connection, job.name, experiment_id, now_ms, Unavailable):
                        times_ms = complete_at_ms, now_ms, self._retain_ms
                        job.run(Turn(connection, self._store, experiment_id, *times_ms))
                    if time.monotonic() > until:
                        break
                if ids and not (job.is_routine and routine_can_wait):
                    has_more |= job.needs_next_round or bool(due(limit=1))
        return has_more
