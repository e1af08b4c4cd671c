"""Reads a shard's stream into SQL, in order. Storing an event a second time adds nothing."""

import logging
import struct
from collections import defaultdict
from collections.abc import Sequence

from whicharm.history import dead_letters, erasures
from whicharm.history.database import Connection, DatabaseError
from whicharm.live.shards import LiveCounts, Shard
from whicharm.live.upgrading import decode_event
from whicharm.model import events
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Reward, Trial
from whicharm.writer.rows import Rows
from whicharm.writer.storing import Discrepancies, store

log = logging.getLogger(__name__)

_BYTES_AT_ONCE = 1_000_000


def ingest(connection: Connection, shard: int, entries: Sequence[events.Entry]) -> Discrepancies:
    """Stores the entries. One that cannot be stored is found by bisection and becomes a dead letter."""
    try:
        with connection.begin_nested():
            return _ingest(connection, shard, entries)
    except (DatabaseError, MemoryError):
        raise  # an outage, and no fault of the entries
    except Exception as error:
        if len(entries) == 1:
            log.exception("An event cannot be stored, and is set aside")
            return _dead_letter(connection, entries[0], type(error).__name__)
    discrepancies = ingest(connection, shard, entries[: len(entries) // 2])
    discrepancies |= ingest(connection, shard, entries[len(entries) // 2 :])
    return discrepancies


def _ingest(connection: Connection, shard: int, entries: Sequence[events.Entry]) -> Discrepancies:
    by_experiment = defaultdict[int, Rows](Rows)
    discrepancies = Discrepancies()
    for entry in entries:
        event = decode_event(entry.event)
        if isinstance(event, events.Trials | events.Rewards | events.Visitors):
            by_experiment[event.experiment_id].add(event, entry.note)
        elif isinstance(event, events.Erasure):
            # In order: earlier trials lose the user, and a later one keeps it.
            discrepancies |= store(connection, by_experiment)
            by_experiment.clear()
            erasures.unlink(connection, shard, event.user_ids)
    discrepancies |= store(connection, by_experiment)
    return discrepancies


def _dead_letter(connection: Connection, entry: events.Entry, reason: str) -> Discrepancies:
    """Stores an entry as dead letters: one per trial or reward if it decodes, so erasure finds user ids."""
    rows = Rows()
    try:
        if isinstance(event := decode_event(entry.event), events.Trials | events.Rewards):
            rows.add(event, entry.note)
        elif isinstance(event, events.Visitors):
            # Store it without its body, since erasure could not find the user ids in there.
            dead_letters.add_unreadable(connection, events.Entry(entry.cursor, b"", entry.note), reason)
            return Discrepancies(misfitting={event.experiment_id})
    except (ValueError, struct.error):
        dead_letters.add_unreadable(connection, entry, reason)
        return Discrepancies()
    letters: list[tuple[Trial | Reward, int]] = [(trial, 0) for trial in rows.trials]
    letters += [(reward, metric) for metric, rewards in rows.rewards.items() for reward in rewards.rows]
    for row, metric in letters:
        dead_letters.add_row(connection, row, reason, metric)
    return Discrepancies(misfitting={row.experiment_id for row, _ in letters})


class Intake:
    """Copies a shard's stream entries to SQL in one transaction. The caller then stores `cursor`."""

    def __init__(self, connection: Connection, shard: Shard, cursor: str) -> None:
        self._connection = connection
        self._shard = shard
        self.cursor = cursor  # of the last entry that the history holds
        self.discrepancies = Discrepancies()
        self.claims: list[str] = []  # the cursors of the entries taken that need a receipt

    def take(self, through: bytes = b"+") -> bool:
        """Stores the next batch of entries up to the stream id `through`. Returns whether it was the last."""
        entries, drained = self._shard.read(_BYTES_AT_ONCE, self.cursor, through)
        if entries:
            self.discrepancies |= ingest(self._connection, self._shard.number, entries)
            self.cursor = entries[-1].cursor
            self.claims += [entry.cursor for entry in entries if entry.needs_receipt]
        return drained

    def catch_up_to(self, experiment: Experiment) -> LiveCounts:
        """Returns the experiment's counts in Redis, after storing exactly the events that they include."""
        live = self._shard.counts(experiment)
        while live.last_id and not self.take(live.last_id):
            pass
        return live
