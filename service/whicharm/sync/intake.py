"""Reads a shard's stream into one transaction."""

from sqlalchemy import Connection

from whicharm.history import ingest
from whicharm.live.shards import Shard, Snapshot
from whicharm.model.experiment import Experiment

_BYTES_AT_ONCE = 1_000_000


class Intake:
    def __init__(self, connection: Connection, shard: Shard, cursor: str) -> None:
        self._connection = connection
        self._shard = shard
        self.cursor = cursor  # of the last entry that the history holds
        self.discrepancies = ingest.Discrepancies()
        self.claims: list[str] = []  # the cursors of the entries taken that need a receipt

    def take(self, through: bytes = b"+") -> bool:
        """Takes the next entries, and says whether they were the last."""
        entries, drained = self._shard.read(_BYTES_AT_ONCE, self.cursor, through)
        if entries:
            self.discrepancies |= ingest.ingest(self._connection, self._shard.number, entries)
            self.cursor = entries[-1].cursor
            self.claims += [entry.cursor for entry in entries if entry.needs_receipt]
        return drained

    def level_with(self, experiment: Experiment) -> Snapshot:
        """Gives the experiment's state in Redis, having taken just the events that it includes."""
        snapshot = self._shard.snapshot(experiment)
        while snapshot.last_id and not self.take(snapshot.last_id):
            pass
        return snapshot
