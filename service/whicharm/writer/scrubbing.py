"""After an erasure, rewrites SQLite's files and the private Redis's log, so the id is gone from disk too."""

import logging
import time

from whicharm.history.database import Database, DatabaseError, cause
from whicharm.history.shards import ShardRow, clear_erasure, read_shards
from whicharm.live.store import Store, Unavailable
from whicharm.writer.shards import Shards

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1
_DRAIN_SECONDS = 30
# SQLite takes no writes while it is rewritten, so a large history is rewritten less often.
_PAUSE_FACTOR = 300
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 30, 23 * 3600


class Scrubber:
    def __init__(self, database: Database, store: Store, shards: Shards, redis_is_private: bool) -> None:
        self._database = database
        self._store = store
        self._shards = shards
        self._redis_is_private = redis_is_private

    def run(self) -> None:
        while True:
            pause_seconds: float = _LOOK_SECONDS
            try:
                if erasures := self._erasures():
                    pause_seconds = _SHORTEST_PAUSE_SECONDS
                    pause_seconds = max(pause_seconds, _PAUSE_FACTOR * self._scrub(erasures))
            except (Unavailable, DatabaseError) as error:
                if pause_seconds > _LOOK_SECONDS:
                    log.warning("Files still hold an erased user id, until the next try: %s", cause(error))
            time.sleep(min(pause_seconds, _LONGEST_PAUSE_SECONDS))

    def _erasures(self) -> list[ShardRow]:
        with self._database.reading() as connection:
            return [row for row in read_shards(connection) if row.erasure is not None]

    def _scrub(self, erasures: list[ShardRow]) -> float:
        """Rewrites the files, marks the erasures as done, and returns the seconds that SQL was blocked."""
        if self._redis_is_private:
            for row in erasures:
                self._shards.drain(row.shard, _DRAIN_SECONDS)  # the erasure's own event holds the id
            self._rewrite_redis_log()
        seconds = self._database.rewrite_files()
        with self._database.writing() as connection:
            for row in erasures:
                clear_erasure(connection, row)
        return seconds

    def _rewrite_redis_log(self) -> None:
        self._store.command("BGREWRITEAOF")
        while True:
            (info,) = self._store.on_each_primary(lambda server: server.info("persistence"))
            if not info["aof_rewrite_in_progress"] and not info["aof_rewrite_scheduled"]:
                break
            time.sleep(0.1)
        if info["aof_last_bgrewrite_status"] != "ok":
            raise Unavailable("Redis could not rewrite its log")
