"""Synchronises Redis and SQL, one shard at a time. Where they disagree, SQL wins.

Every step holds the shard's SQL lock and may be repeated after a crash at any point.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from whicharm.history import experiments
from whicharm.history.database import TURN_SECONDS, Database
from whicharm.history.shards import Lock, last_link, lock_shard, move_cursor, try_shard
from whicharm.live import keys, upgrading
from whicharm.live.calls import Call
from whicharm.live.shards import Shard
from whicharm.live.store import Store, Unavailable
from whicharm.model.clock import Clock
from whicharm.model.experiment import ALL_SHARDS, LINK_SHARD, shard_of_name
from whicharm.model.ids import Installation, Signer
from whicharm.writer.ingest import Intake
from whicharm.writer.links import LinkPublisher
from whicharm.writer.publishing import Publisher

# Work that can take long holds a shard's lock for about this long at a time.
SLICE_SECONDS = 0.05
# Well within the timeout of a call to Redis.
_LISTEN_SECONDS = 0.5


class Step(NamedTuple):
    """Where a shard stands after `Shards.step`."""

    complete_at_ms: int | None  # if the stream was drained: the history holds all events before this time
    unserved: frozenset[str]  # the experiments whose current definition Redis lacks
    is_loaded: bool
    can_load_more: bool


class Shards:
    def __init__(self, database: Database, store: Store, installation: Installation, clock: Clock) -> None:
        self._database = database
        self._store = store
        self._signer = Signer(installation.secret)
        self._clock = clock
        self.live = [Shard(store, installation, number) for number in ALL_SHARDS]

    def upgrade(self) -> None:
        """Converts data in Redis from an earlier release's format to the current one."""
        for shard in self.live:
            upgrading.upgrade(shard)

    def can_count(self) -> bool:
        return all(shard.can_count() for shard in self.live)

    def backlog_bytes(self) -> int:
        calls = [Call("backlog", (keys.of_shard(number).events,)) for number in ALL_SHARDS]
        return sum(size for size in self._store.run_all(calls) if isinstance(size, int))

    def wait_for_claim(self) -> bool:
        """Blocks briefly, and returns whether a worker is holding an answer until SQL has its event."""
        return self._store.command("BLPOP", keys.WAKE, _LISTEN_SECONDS) is not None

    def drain(self, number: int, timeout_seconds: float) -> None:
        """Returns once SQL has every event that the shard held when this was called."""
        self._repeat(number, lambda step: bool(step.complete_at_ms), timeout_seconds)

    def publish(self, name: str, timeout_seconds: float) -> None:
        """Returns once Redis has the experiment's current definition, or has dropped a deleted experiment."""
        number = shard_of_name(name)
        self._repeat(number, lambda step: name not in step.unserved, timeout_seconds, load=True, only=name)

    def rebuild(self, number: int) -> int:
        """Reloads a shard of Redis from SQL, and returns how many experiments it has."""
        with self._database.writing() as connection:
            lock_shard(connection, number)
            self.live[number].close()
            count = len(experiments.stamps(connection, number))

        def is_over(step: Step) -> bool:
            if step.unserved and step.complete_at_ms and not step.can_load_more:
                raise Unavailable(f"{min(step.unserved)} cannot be loaded; `whicharm check` says more")
            return not step.unserved

        self._repeat(number, is_over, float("inf"), load=True)
        return count

    def step(
        self, number: int, lock: Lock = try_shard, *, load: bool = False, only: str | None = None
    ) -> Step | None:
        """Stores a batch of shard `number`'s events in SQL, and publishes changed definitions to Redis.

        With `load`, it also briefly loads state that Redis lacks, for all experiments or the one named
        `only`. Returns None if `lock` could not take the shard's lock.
        """
        shard = self.live[number]
        upgrading.upgrade(shard)  # an old snapshot can be restored under a running service
        refusal = None
        can_load_more = False
        with self._database.writing() as connection:
            if (stored := lock(connection, number)) is None:
                return None
            publisher = (
                LinkPublisher(connection, shard, self._signer)
                if number == LINK_SHARD
                else Publisher(connection, self._store, shard, self._signer, self._clock)
            )
            if is_revised := shard.advance(stored.cursor, or_close=True) != stored.revision:
                publisher.update()
            # A Redis that was rolled back may have answered wrongly, so its claims get no receipt.
            is_trusted = not is_revised or shard.serves_any()
            read_at_ms, intake = self._clock(), Intake(connection, shard, stored.cursor)
            is_drained = intake.take()
            if last_link(connection):
                shard.expect_links()
            if publisher.reconcile(intake):
                is_drained = False  # events may have come in just before the suspension
            try:
                if load and is_revised:
                    can_load_more = publisher.load(intake, is_drained, time.monotonic() + SLICE_SECONDS, only)
                    publisher.reconcile(intake)
            except Unavailable as error:
                # A full Redis refuses a load, and may need this very drain to make room.
                refusal = error
            if intake.cursor != stored.cursor:
                move_cursor(connection, number, intake.cursor)
            if is_revised and not refusal and not publisher.unserved:
                shard.open(stored.revision if publisher.is_complete else "")
        if intake.claims and is_trusted:
            shard.give_receipts(intake.claims)
        if intake.cursor != stored.cursor:
            shard.advance(intake.cursor, or_close=False)
        if refusal:
            raise refusal
        complete_at_ms = read_at_ms if is_drained else None
        return Step(complete_at_ms, frozenset(publisher.unserved), publisher.is_complete, can_load_more)

    def _repeat(self, number: int, is_over: Callable[[Step], bool], seconds: float, **options: Any) -> None:
        deadline = time.monotonic() + seconds
        while not ((step := self.step(number, lock_shard, **options)) and is_over(step)):
            if time.monotonic() > deadline:
                raise Unavailable("the history is still catching up")
            time.sleep(TURN_SECONDS)
