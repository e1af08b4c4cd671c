"""Checks that one Redis is used with one database. With two of either, users would be enrolled twice."""

import secrets
import time
from dataclasses import dataclass

from whicharm.history.database import Connection, Database
from whicharm.history.schema import lock_heartbeat, write_heartbeat
from whicharm.live import keys
from whicharm.live.shards import Shard
from whicharm.live.store import Store
from whicharm.live.upgrading import OLD_FORMATS
from whicharm.model.clock import Clock
from whicharm.problems import Problem
from whicharm.writer.shards import Shards

_BEAT_MS = 2000
_SILENCE_MS = 3 * _BEAT_MS
_FOREIGN_REDIS = (
    "This Redis belongs to another database. Give every node the same WHICHARM_DATABASE_URL,"
    " or give this one a Redis of its own."
)
_SECOND_REDIS = (
    "A running node uses this database with another Redis, or with its private one."
    " Give every node the same WHICHARM_REDIS_URL."
)


@dataclass
class StoreBinding:
    database: Database
    store: Store
    shards: Shards
    clock: Clock
    _beat_at_ms: int = 0

    def verify(self) -> None:
        """Raises a Problem if Redis holds the data of a later release, or of another database."""
        statuses = [shard.peek() for shard in self.shards.live]
        if any(status.format not in ("", *OLD_FORMATS, keys.FORMAT) for status in statuses):
            raise Problem(409, "newer_format", "Redis holds the data of a later Whicharm. Upgrade this one.")
        if any(map(Shard.is_foreign, self.shards.live, statuses)):
            raise Problem(409, "foreign_redis", _FOREIGN_REDIS)

    def join(self) -> None:
        """Binds this Redis to the database. Raises a Problem if a running node uses another Redis."""
        self.verify()
        # An empty Redis has either lost its data or is the wrong one. A live heartbeat shows the latter.
        beats: set[int] = set()
        while (beat_at_ms := self._claim()) is not None:
            beats.add(beat_at_ms)
            if len(beats) > 1:
                raise Problem(409, "second_redis", _SECOND_REDIS)
            time.sleep(0.2)

    def beat(self) -> None:
        """Records in SQL, every few seconds, that a node is running with this Redis."""
        if abs(self.clock() - self._beat_at_ms) >= _BEAT_MS:
            with self.database.writing() as connection:
                self._sign(connection, self._redis_id())

    def leave(self) -> None:
        with self.database.writing() as connection:
            write_heartbeat(connection, beat_at_ms=None)

    def _claim(self) -> int | None:
        """Binds this Redis and returns None, unless another has a recent heartbeat: then returns its time."""
        with self.database.writing() as connection:
            (redis_id, beat_at_ms), mine = lock_heartbeat(connection), self._redis_id()
            if redis_id != mine and abs(self.clock() - (beat_at_ms or 0)) < _SILENCE_MS:
                return beat_at_ms
            self._sign(connection, mine)
            return None

    def _sign(self, connection: Connection, redis_id: str) -> None:
        self._beat_at_ms = self.clock()
        write_heartbeat(connection, redis_id=redis_id, beat_at_ms=self._beat_at_ms)

    def _redis_id(self) -> str:
        while (redis_id := self.store.command("GET", keys.REDIS_ID)) is None:
            self.store.command("SET", keys.REDIS_ID, secrets.token_hex(8), "NX")
        return str(redis_id.decode())
