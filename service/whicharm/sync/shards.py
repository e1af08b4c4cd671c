"""Brings one shard of Redis and the history into step. Where they disagree, the history wins.

Every step holds the shard's SQL lock and may be repeated after a crash at any point.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, update

from whicharm.history import advice, endings, experiments, maturing, tables, totals
from whicharm.history.database import Database, lock_shard, try_shard
from whicharm.live import keys, loading
from whicharm.live.calls import Call
from whicharm.live.shards import Shard
from whicharm.live.store import Store, Unavailable
from whicharm.model.clock import Clock
from whicharm.model.experiment import SHARDS
from whicharm.model.ids import Signer
from whicharm.model.installation import Installation
from whicharm.sync.intake import Intake
from whicharm.sync.publishing import Publisher


class _Result(NamedTuple):
    drained: bool
    published: bool


class Shards:
    def __init__(self, database: Database, store: Store, installation: Installation, clock: Clock) -> None:
        self._database = database
        self._store = store
        self._publisher = Publisher(store, Signer(installation.secret), clock)
        self._clock = clock
        self.live = [Shard(store, installation, number) for number in range(SHARDS)]

    def can_count(self) -> bool:
        return all(shard.can_count() for shard in self.live)

    def backlog_bytes(self) -> int:
        calls = [Call("backlog", (keys.of_shard(number).events,)) for number in range(SHARDS)]
        return sum(each for each in self._store.run_all(calls) if isinstance(each, int))

    def step(self, number: int) -> bool:
        """Does one transaction's worth, unless another node is at it, and says whether no more is left."""
        return self._step(number, try_shard).drained

    def drain(self, number: int, timeout_seconds: float) -> None:
        self._step_until(number, timeout_seconds, lambda result: result.drained)

    def publish(self, number: int, timeout_seconds: float) -> None:
        """Returns once Redis serves the shard's experiments as SQL has them."""
        self._step_until(number, timeout_seconds, lambda result: result.published)

    def rebuild(self, number: int) -> int:
        """Says how many experiments the shard has."""
        with self._database.writing() as connection:
            lock_shard(connection, number)
            self.live[number].close()
            count = len(experiments.stamps(connection, number))
        # A running writer may be the one that loads it, holding the lock for as long as that takes.
        while not self._step(number, try_shard).published:
            time.sleep(0.05)
        return count

    def _step_until(self, number: int, timeout_seconds: float, done: Callable[[_Result], bool]) -> None:
        deadline = time.monotonic() + timeout_seconds
        while not done(self._step(number, lock_shard)):
            if time.monotonic() > deadline:
                raise Unavailable("the history is still catching up")

    def _step(self, number: int, lock: Callable[[Connection, int], Row[Any] | None]) -> _Result:
        shard, refusal = self.live[number], None
        with self._database.writing() as connection:
            if (stored := lock(connection, number)) is None:
                return _Result(drained=True, published=False)
            revised = shard.advance(stored.cursor, or_close=True) != stored.revision
            new, suspended = self._publisher.update(connection, shard) if revised else ([], [])
            read_at_ms, intake = self._clock(), Intake(connection, shard)
            drained = intake.take()
            self._correct(connection, intake, suspended)
            if intake.cursor:
                move = update(tables.shards).where(tables.shards.c.shard == number)
                connection.execute(move.values(cursor=intake.cursor))
            try:
                # A suspended one waits until the history holds all that Redis had counted for it.
                for name in new + suspended if drained else new:
                    self._publisher.load(connection, name)
            except Unavailable as error:
                # A full Redis refuses a load, and may need this very drain to make room.
                refusal = error
            ended = drained and self._review(connection, number, read_at_ms)
            if renewed := advice.renew_next(connection, number, read_at_ms):
                loading.advise(self._store, *renewed)
            published = not revised or (
                not refusal and (drained or not suspended) and shard.open(stored.revision)
            )
        if intake.cursor:
            shard.advance(intake.cursor, or_close=False)
        if refusal:
            raise refusal
        return _Result(drained and not ended, published and not ended)

    def _review(self, connection: Connection, number: int, complete_at_ms: int) -> bool:
        """Does what the passing of time calls for, and says whether that changed a definition."""
        judged = maturing.mature(connection, number, complete_at_ms)
        for experiment in judged:
            if experiment.definition.goal == "decide":
                self._publisher.advise(connection, experiment)
        return endings.review(connection, number, judged, complete_at_ms)

    def _correct(self, connection: Connection, intake: Intake, suspended: list[str]) -> None:
        while intake.overcounted:
            experiment = experiments.find(connection, intake.overcounted.pop())
            if experiment and experiment.name not in suspended:
                held = intake.level_with(experiment).counts
                loading.correct(self._store, experiment, held, totals.read(connection, experiment).counts)
