"""The history writer: finds the shards that need work, and steps them."""

import logging
import threading

from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from whicharm.history import maturing, tables
from whicharm.history.database import Database
from whicharm.live.store import Unavailable
from whicharm.model.clock import Clock
from whicharm.sync.pairing import Pairing
from whicharm.sync.shards import Shards

log = logging.getLogger(__name__)

_REST_SECONDS = 0.2


class Writer:
    def __init__(self, database: Database, shards: Shards, pairing: Pairing, clock: Clock) -> None:
        self._database = database
        self._shards = shards
        self._pairing = pairing
        self._clock = clock

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                drained = self.round()
                self._pairing.beat()
            except (Unavailable, SQLAlchemyError) as error:
                log.warning("The writer is waiting: %s", error)
                drained = True
            if drained:
                stop.wait(_REST_SECONDS)
        self.drain()
        self._pairing.leave()

    def drain(self) -> None:
        while not self.round():
            pass

    def round(self) -> bool:
        """Gives each shard one step at most, and says whether all streams were emptied."""
        with self._database.reading() as connection:
            stored = connection.execute(select(tables.shards)).all()
            due = maturing.shards_due(connection, self._clock())
        drained = True
        for number, cursor, revision in stored:
            held = self._shards.live[number].peek()
            if number in due or (held.cursor, held.revision, held.backlog) != (cursor, revision, 0):
                drained &= self._shards.step(number)
        return drained
