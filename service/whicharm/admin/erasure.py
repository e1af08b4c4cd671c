"""Erases a person's ids and links everywhere, in Redis and in SQL. Their trials stay, without the ids."""

import logging
import time

from whicharm.admin.overrides import erase_overrides
from whicharm.history import changes, erasures, experiments, links
from whicharm.history.changes import Author
from whicharm.history.database import TURN_SECONDS, Database, DatabaseError, cause
from whicharm.history.shards import ShardRow, clear_erasure, last_link, lock_shard, read_shards
from whicharm.live import link_shard
from whicharm.live.calls import pages
from whicharm.live.store import Store, Unavailable
from whicharm.model.access import Caller
from whicharm.model.clock import Clock
from whicharm.model.experiment import ALL_SHARDS, LINK_SHARD, SHARDS
from whicharm.model.ids import Signer
from whicharm.writer.shards import Shards

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 30
# The limits of one batch: on its ids, and on its ids times the shard's experiments.
_IDS_AT_ONCE, _ROWS_AT_ONCE = 2500, 10_000
_LOOK_SECONDS = 1
# SQLite takes no writes while it is rewritten, so a large history is rewritten less often.
_PAUSE_FACTOR = 300
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 30, 23 * 3600


class Eraser:
    def __init__(self, database: Database, shards: Shards, signer: Signer, clock: Clock) -> None:
        self._database = database
        self._shards = shards
        self._signer = signer
        self._clock = clock

    def erase(self, user_id: str, caller: Caller) -> None:
        """Removes a user id, and all ids linked to it, from Redis and SQL. Safe to repeat if it fails."""
        started_ms = self._clock()
        for number in ALL_SHARDS:  # so that the history has every link
            self._shards.drain(number, _DRAIN_SECONDS)
        with self._database.reading() as connection:
            # An account comes after its devices, so that no step has to delete all of a placeholder's links.
            person = [*sorted(erasures.ids_of(connection, user_id) - {user_id}), user_id]
            last = last_link(connection)
        with self._database.writing() as connection:
            erasures.start(connection, user_id, person)
            # Logged first, since an erasure that fails midway has changed things too.
            changes.log(connection, "user_erased", started_ms, Author(caller))
        erase_overrides(self._database, self._shards, person, started_ms, caller)
        hashes = {each: self._signer.user_hash(each) for each in person}
        for number in (LINK_SHARD, *range(SHARDS)):  # links first, or they could give a trial an erased id
            left = person
            while left := left[self._erase_some(number, left, hashes) :]:
                time.sleep(TURN_SECONDS)
        with self._database.reading() as connection:
            for ids in pages(person, _IDS_AT_ONCE):
                if erasures.knows_any(connection, ids, started_ms) or links.knows_any(connection, ids, last):
                    raise Unavailable("it lost the erasure before the history had it")
        with self._database.writing() as connection:
            erasures.end(connection, user_id)

    def _erase_some(self, number: int, user_ids: list[str], hashes: dict[str, bytes]) -> int:
        """Erases the first few `user_ids` in shard `number`. Returns how many; all, if the shard is empty."""
        # Under the lock, so that no reload from SQL puts the ids back in Redis.
        with self._database.writing() as connection:
            lock_shard(connection, number)
            ids = [experiment_id for experiment_id, _ in experiments.stamps(connection, number).values()]
            count = max(1, min(_IDS_AT_ONCE, _ROWS_AT_ONCE // max(len(ids), 1)))
            some = {each: hashes[each] for each in user_ids[:count]}
            if number == LINK_SHARD and last_link(connection):
                link_shard.erase(self._shards.live[number].store, some)
            elif ids or experiments.is_purging(connection, number):
                self._shards.live[number].erase(ids, some)
            else:
                return len(user_ids)
        self._shards.drain(number, _DRAIN_SECONDS)
        return count


class Scrubber:
    """Gets erased ids off the disk: rewrites SQLite's files, and the log of a Redis that `serve` started."""

    def __init__(self, database: Database, store: Store, shards: Shards, redis_is_private: bool) -> None:
        self._database = database
        self._store = store
        self._shards = shards
        self._redis_is_private = redis_is_private

    def run(self) -> None:
        while True:
            pause_seconds: float = _LOOK_SECONDS
            try:
                with self._database.reading() as connection:
                    erased = [row for row in read_shards(connection) if row.erasure is not None]
                if erased:
                    pause_seconds = _SHORTEST_PAUSE_SECONDS
                    pause_seconds = max(pause_seconds, _PAUSE_FACTOR * self._scrub(erased))
            except (Unavailable, DatabaseError) as error:
                if pause_seconds > _LOOK_SECONDS:
                    log.warning("Files still hold an erased user id, until the next try: %s", cause(error))
            time.sleep(min(pause_seconds, _LONGEST_PAUSE_SECONDS))

    def _scrub(self, erased: list[ShardRow]) -> float:
        """Purges erased ids from disk: drains a private Redis and rewrites its log, and vacuums SQLite.

        Then marks the erasures as done. Returns the seconds for which the vacuum blocked SQL's writers.
        """
        if self._redis_is_private:
            for row in erased:
                self._shards.drain(row.shard, _DRAIN_SECONDS)  # the erasure's own event holds the id
            self._rewrite_redis_log()
        seconds = self._database.rewrite_files()
        with self._database.writing() as connection:
            for row in erased:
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
