"""The history writer: finds the shards that need work, and steps them."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from whicharm.history import endings, progress, tables
from whicharm.history.database import Database, cause
from whicharm.live.store import Unavailable
from whicharm.model.clock import Clock
from whicharm.sync.pairing import Pairing
from whicharm.sync.shards import Shards

log = logging.getLogger(__name__)

_REST_SECONDS = 0.2
# Reports promise every event that is 2 seconds old.
_LONGEST_CYCLE_SECONDS = 1.2
_LAST_DRAIN_SECONDS = 30
_COMPLAINT_MS = 10_000


class Writer:
    def __init__(self, database: Database, shards: Shards, pairing: Pairing, clock: Clock) -> None:
        self._database = database
        self._shards = shards
        self._pairing = pairing
        self._clock = clock
        self._complained_ms = 0

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            drained, started = True, time.monotonic()
            with self._patiently():
                drained = self.round()
                self._pairing.beat()
            if drained:
                # Fewer, larger transactions cost far less, so long rounds earn longer rests.
                worked = time.monotonic() - started
                stop.wait(max(_REST_SECONDS, min(6 * worked, _LONGEST_CYCLE_SECONDS - worked)))
        # What a store that is down keeps from the history now waits in Redis for the next start.
        deadline = time.monotonic() + _LAST_DRAIN_SECONDS
        with self._patiently():
            while not self.round() and time.monotonic() < deadline:
                pass
            self._pairing.leave()

    def round(self) -> bool:
        """Gives each shard one step at most, and says whether nothing is left to do at once."""
        with self._database.reading() as connection:
            stored = connection.execute(select(tables.shards)).all()
            due = progress.shards_due(connection, self._clock()) | endings.shards_due(
                connection, self._clock()
            )
        drained = True
        for number, cursor, revision in stored:
            # On a Cluster, the other shards' servers may be well.
            with self._patiently((Unavailable,)):
                held = self._shards.live[number].peek()
                if number in due or (held.cursor, held.revision, held.backlog) != (cursor, revision, 0):
                    drained &= self._shards.step(number)
        return drained

    @contextmanager
    def _patiently(
        self, failures: tuple[type[Exception], ...] = (Unavailable, SQLAlchemyError)
    ) -> Iterator[None]:
        try:
            yield
        except failures as error:
            if abs(self._clock() - self._complained_ms) >= _COMPLAINT_MS:
                self._complained_ms = self._clock()
                store = "Redis" if isinstance(error, Unavailable) else "the database"
                log.warning("The writer is waiting for %s: %s", store, cause(error))
