"""The writer's loop. Each round stores each shard's events, then briefly runs jobs and reloads Redis."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from whicharm.history.database import OUTAGES, TURN_SECONDS, Database, DatabaseError, cause
from whicharm.history.jobs import shards_due
from whicharm.history.shards import read_shards
from whicharm.live import threads
from whicharm.live.store import Unavailable
from whicharm.model.clock import Clock
from whicharm.model.experiment import ALL_SHARDS, LINK_SHARD
from whicharm.writer import links
from whicharm.writer.binding import StoreBinding
from whicharm.writer.jobs.runner import JobRunner
from whicharm.writer.keyring import KeyringPublisher
from whicharm.writer.shards import Shards

log = logging.getLogger(__name__)

_REST_SECONDS = 0.2
# An event must show in reports within 2 seconds.
_LONGEST_CYCLE_SECONDS = 1.2
# After this long on loads and jobs, events come first again.
_OTHER_WORK_SECONDS = 0.1
_LAST_DRAIN_SECONDS = 30
_COMPLAINT_MS = 10_000


class Writer:
    def __init__(
        self,
        database: Database,
        shards: Shards,
        jobs: JobRunner,
        binding: StoreBinding,
        keyring: KeyringPublisher,
        clock: Clock,
    ) -> None:
        self._database = database
        self._shards = shards
        self._jobs = jobs
        self._binding = binding
        self._keyring = keyring
        self._clock = clock
        self._complained_ms = 0
        self._turns = deque(ALL_SHARDS)  # the shard that has waited longest comes first
        self._complete_at_ms = [0] * len(ALL_SHARDS)
        self._unloaded: set[int] = set()

    def run(self, stop: threading.Event) -> None:
        wake = threading.Event()
        listener = threads.start("wakes the writer", self._listen, wake, stop)
        while not stop.is_set():
            is_done, started = True, time.monotonic()
            wake.clear()
            with self._patiently():
                is_done = self.round(routine_can_wait=True)
                self._binding.beat()
            # Fewer, larger transactions cost far less, so long rounds earn longer rests.
            worked = time.monotonic() - started
            rest = max(_REST_SECONDS, min(6 * worked, _LONGEST_CYCLE_SECONDS - worked))
            time.sleep(TURN_SECONDS)
            if is_done:
                wake.wait(rest)
        # A last drain. If either store is down, the events wait in Redis for the next start.
        deadline = time.monotonic() + _LAST_DRAIN_SECONDS
        with self._patiently():
            while not self._store_events() and time.monotonic() < deadline:
                pass
            self._binding.leave()
        listener.join()  # closing Redis's connections under it would look like an outage

    def catch_up(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.round(routine_can_wait=True) and time.monotonic() < deadline:
            pass

    def round(self, *, routine_can_wait: bool = False) -> bool:
        """Runs one round, and returns whether no work is left for now.

        With `routine_can_wait`, routine jobs that the round had no time for do not count as work left.
        """
        is_drained = self._store_events()
        with self._patiently():
            self._keyring.publish()
        return self._do_other_work(routine_can_wait) and is_drained

    def _listen(self, wake: threading.Event, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                if self._shards.wait_for_claim():
                    wake.set()
            except Unavailable:
                stop.wait(_REST_SECONDS / 2)  # the round reports it
        wake.set()

    def _store_events(self) -> bool:
        """Copies at most one batch of events to SQL for each shard. Returns whether none are left waiting."""
        with self._database.reading() as connection:
            rows = read_shards(connection)
        is_drained, self._unloaded = True, set()
        has_links = rows[LINK_SHARD].linked_through > 0
        for row in (rows[LINK_SHARD], *rows[:LINK_SHARD]):
            # On a Cluster, the other shards' servers may still be up.
            with self._patiently(row.shard):
                now_ms, status = self._clock(), self._shards.live[row.shard].peek()
                is_idle = (status.cursor, status.revision, status.backlog) == (row.cursor, row.revision, 0)
                if is_idle and (status.expects_links or not has_links):
                    self._complete_at_ms[row.shard] = now_ms
                elif step := self._shards.step(row.shard):
                    is_drained &= step.complete_at_ms is not None
                    self._complete_at_ms[row.shard] = step.complete_at_ms or self._complete_at_ms[row.shard]
                    if not step.is_loaded:
                        self._unloaded.add(row.shard)
        with self._patiently(LINK_SHARD):
            is_drained &= links.follow(self._database)
        return is_drained

    def _do_other_work(self, routine_can_wait: bool) -> bool:
        """Runs due jobs and Redis reloads, shard by shard, for a short time. Returns whether all are done."""
        with self._database.reading() as connection:
            due, urgent = shards_due(connection, self._clock(), self._jobs.prunes)
        is_done, until = True, time.monotonic() + _OTHER_WORK_SECONDS
        for number in [number for number in self._turns if number in due or number in self._unloaded]:
            if time.monotonic() > until:
                is_done &= routine_can_wait and number not in urgent | self._unloaded
                continue
            self._turns.remove(number)
            self._turns.append(number)
            with self._patiently(number):
                if number in due and self._jobs.run(
                    number, self._complete_at_ms[number], routine_can_wait=routine_can_wait
                ):
                    is_done = False
            with self._patiently(number):
                if number in self._unloaded and (step := self._shards.step(number, load=True)):
                    is_done &= not step.can_load_more
        return is_done

    @contextmanager
    def _patiently(self, shard: int | None = None) -> Iterator[None]:
        """Swallows errors so that the loop goes on, and logs at most one in 10 s.

        If `shard` is given, an SQL outage is raised instead, since the other shards would fail too.
        """
        try:
            yield
        except Exception as error:
            if shard is not None and isinstance(error, OUTAGES):
                raise
            if abs(self._clock() - self._complained_ms) < _COMPLAINT_MS:
                return
            self._complained_ms = self._clock()
            if isinstance(error, Unavailable | DatabaseError):
                store = "Redis" if isinstance(error, Unavailable) else "the database"
                log.warning("The writer is waiting for %s: %s", store, cause(error))
            else:
                log.exception("The writer failed, and goes on with its other work")
