"""Unlinks a person from every experiment, in Redis and in SQL."""

from whicharm.history import experiments, visitors
from whicharm.history.database import Database
from whicharm.history.shards import lock_shard
from whicharm.live.store import Unavailable
from whicharm.model.clock import Clock
from whicharm.model.experiment import SHARDS
from whicharm.model.ids import Signer
from whicharm.writer.shards import Shards

_DRAIN_SECONDS = 30


class Eraser:
    def __init__(self, database: Database, shards: Shards, signer: Signer, clock: Clock) -> None:
        self._database = database
        self._shards = shards
        self._signer = signer
        self._clock = clock

    def erase(self, user_id: str) -> None:
        """Removes the id, and those linked to it, from both stores. After a failure, call it again."""
        started_ms = self._clock()
        for number in range(SHARDS):  # so that the history has every link
            self._shards.drain(number, _DRAIN_SECONDS)
        with self._database.writing() as connection:
            person = visitors.start_erasure(connection, user_id)
        for number, shard in enumerate(self._shards.live):
            # Under the lock, so that no load from the history puts the user back.
            with self._database.writing() as connection:
                lock_shard(connection, number)
                ids = [experiment_id for experiment_id, _ in experiments.stamps(connection, number).values()]
                if has_rows := bool(ids) or experiments.is_purging(connection, number):
                    for each in person:
                        shard.erase(ids, each, self._signer.user_hash(each))
            if has_rows:
                self._shards.drain(number, _DRAIN_SECONDS)
        with self._database.writing() as connection:
            if any(visitors.knows_user(connection, each, started_ms) for each in person):
                raise Unavailable("it lost the erasure before the history had it")
            visitors.end_erasure(connection, user_id)
