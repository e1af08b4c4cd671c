"""Reads a shard's stream into SQL, in order. Storing an event a second time adds nothing."""

import logging
import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from whicharm.history import dead_letters, erasures, links
from whicharm.history.database import Connection, DatabaseError
from whicharm.history.shards import lock_shard
from whicharm.live import link_shard, upgrading
from whicharm.live.shards import LiveCounts, Shard
from whicharm.model import events
from whicharm.model.experiment import LINK_SHARD, Experiment
from whicharm.writer.storing import Rows, store

log = logging.getLogger(__name__)

_BYTES_AT_ONCE = 1_000_000


@dataclass
class Intake:
    """Copies a shard's stream entries to SQL in one transaction. The caller then stores `cursor`."""

    connection: Connection
    shard: Shard
    cursor: str  # of the last entry that the history holds
    claims: list[str] = field(default_factory=list)  # the cursors of the entries taken that need a receipt
    # The ids of the experiments for which Redis holds something that the history left out.
    overcounted: set[int] = field(default_factory=set)  # correcting their counts is enough
    misfitting: set[int] = field(default_factory=set)  # these need a reload
    has_stray_links: bool = False  # whether Redis holds a link that the history left out

    def take(self, through: bytes = b"+") -> bool:
        """Stores the next batch of entries up to the stream id `through`. Returns True if none is left."""
        entries, drained = self.shard.read(_BYTES_AT_ONCE, self.cursor, through)
        if entries:
            self._ingest(entries)
            self.cursor = entries[-1].cursor
            self.claims += [entry.cursor for entry in entries if entry.needs_receipt]
        return drained

    def catch_up_to(self, experiment: Experiment) -> LiveCounts:
        """Returns the experiment's counts in Redis, after storing exactly the events that they include."""
        live = self.shard.counts(experiment)
        self.take_through(live.last_id)
        return live

    def take_through(self, last_id: bytes) -> None:
        """Stores all entries up to that stream id, which is empty if the stream was."""
        while last_id and not self.take(last_id):
            pass

    def _ingest(self, entries: Sequence[events.Entry]) -> None:
        """Stores the entries. One that cannot be stored is found by bisection and becomes a dead letter."""
        try:
            with self.connection.begin_nested():
                self._store_in_order(entries)
            return
        except (DatabaseError, MemoryError):
            raise  # an outage, and no fault of the entries
        except Exception as error:
            if len(entries) == 1:
                log.exception("An event cannot be stored, and is set aside")
                self._dead_letter(entries[0], type(error).__name__)
                return
        self._ingest(entries[: len(entries) // 2])
        self._ingest(entries[len(entries) // 2 :])

    def _store_in_order(self, entries: Sequence[events.Entry]) -> None:
        by_experiment = defaultdict[int, Rows](Rows)
        pairs: list[tuple[str, str]] = []
        for event, note in chain.from_iterable(map(upgrading.decode, entries)):
            if isinstance(event, events.Trials | events.Rewards | events.Visitors | events.Choices):
                by_experiment[event.experiment_id].add(event, note)
            elif isinstance(event, events.Links):
                statuses = zip(event.pairs, note, strict=True)
                pairs += [pair for pair, status in statuses if status == events.LinkStatus.NEW]
            elif isinstance(event, events.Erasure) and self.shard.number == LINK_SHARD:
                self._link(pairs)
                pairs.clear()
                self.has_stray_links |= links.remove(self.connection, event.user_ids)
            elif isinstance(event, events.Erasure):
                # In order: earlier trials lose the user, and a later one keeps it.
                self._store(by_experiment)
                by_experiment.clear()
                erasures.unlink(self.connection, self.shard.number, event.user_ids)
        self._store(by_experiment)
        self._link(pairs)

    def _link(self, pairs: list[tuple[str, str]]) -> None:
        if pairs and self.shard.number == LINK_SHARD:
            self.has_stray_links |= not links.add(self.connection, pairs)
        elif pairs:  # an earlier release made them in an experiment, so the links' shard lacks them
            lock_shard(self.connection, LINK_SHARD)
            links.add(self.connection, pairs, keep_refused=True)
            link_shard.suspend(self.shard.store)

    def _store(self, by_experiment: dict[int, Rows]) -> None:
        store(self.connection, by_experiment)
        for experiment_id, rows in by_experiment.items():
            if rows.has_misfits:
                self.misfitting.add(experiment_id)
            elif rows.is_overcounted:
                self.overcounted.add(experiment_id)

    def _dead_letter(self, entry: events.Entry, reason: str) -> None:
        """Stores an entry as dead letters: one for each trial or reward, so that an erasure finds its users.

        A `Visitors` or `Links` event loses its ids, and an entry that does not decode is stored whole.
        """
        rows = Rows()
        try:
            event, note = upgrading.decode(entry)[0]
            if isinstance(event, events.Trials | events.Rewards):
                rows.add(event, note)
            elif isinstance(event, events.Visitors | events.Links):
                without_ids = events.Entry(entry.cursor, b"", entry.note)  # an erasure could not find them
                dead_letters.add_unreadable(self.connection, without_ids, reason)
                if isinstance(event, events.Links):
                    self.has_stray_links = True
                else:
                    self.misfitting.add(event.experiment_id)
        except (ValueError, struct.error):
            dead_letters.add_unreadable(self.connection, entry, reason)
            return
        for trial in rows.trials:
            dead_letters.add_row(self.connection, trial, reason)
            self.misfitting.add(trial.experiment_id)
        for metric, rewards in rows.rewards.items():
            for reward in rewards.rows:
                dead_letters.add_row(self.connection, reward, reason, metric)
                self.misfitting.add(reward.experiment_id)
