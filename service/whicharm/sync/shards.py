"""Brings one shard of Redis and the history into step. Where they disagree, the history wins.

Every step holds the shard's SQL lock and may be repeated after a crash at any point.
"""

import time
from collections.abc import Iterator

from sqlalchemy import Connection, update

from whicharm.history import advice, experiments, ingest, maturing, records, tables, totals
from whicharm.history.database import Database, lock_shard
from whicharm.live import loading
from whicharm.live.shards import Shard
from whicharm.live.store import Store, Unavailable
from whicharm.model.clock import Clock
from whicharm.model.experiment import SHARDS, Experiment
from whicharm.model.ids import Signer
from whicharm.model.installation import Installation

_BYTES_A_STEP = 1_000_000


class Shards:
    def __init__(self, database: Database, store: Store, installation: Installation, clock: Clock) -> None:
        self._database = database
        self._store = store
        self._signer = Signer(installation.secret)
        self._clock = clock
        self.live = [Shard(store, installation, number) for number in range(SHARDS)]

    def step(self, number: int) -> bool:
        """Does one transaction's worth, and says whether that emptied the stream."""
        return self._step(number)[0]

    def publish(self, number: int, timeout_seconds: float) -> None:
        """Returns once Redis serves the shard's experiments as SQL has them."""
        deadline = time.monotonic() + timeout_seconds
        while not self._step(number)[1]:
            if time.monotonic() > deadline:
                raise Unavailable("the history is still catching up")

    def _step(self, number: int) -> tuple[bool, bool]:
        shard = self.live[number]
        with self._database.writing() as connection:
            stored = lock_shard(connection, number)
            revised = shard.advance(stored.cursor, or_close=True) != stored.revision
            suspended = self._update_definitions(connection, number) if revised else []
            read_at_ms = self._clock()
            entries, drained = shard.read(_BYTES_A_STEP)
            if entries:
                ingest.ingest(connection, entries)
                move = update(tables.shards).where(tables.shards.c.shard == number)
                connection.execute(move.values(cursor=entries[-1].cursor))
            if drained:
                for experiment in maturing.mature(connection, number, read_at_ms):
                    loading.advise(self._store, experiment, advice.of(connection, experiment))
                # Only now does the history hold all that Redis had counted for them.
                for name in suspended:
                    self._load(connection, experiments.get(connection, name))
            published = not revised or ((drained or not suspended) and shard.open(stored.revision))
        if entries:
            shard.advance(entries[-1].cursor, or_close=False)
        return drained, published

    def _update_definitions(self, connection: Connection, number: int) -> list[str]:
        """Gives the names of the experiments that must wait for the stream to drain."""
        shard, wanted = self.live[number], experiments.stamps(connection, number)
        shard.keep_only({name: experiment_id for name, (experiment_id, _) in wanted.items()})
        held, is_open, suspended = shard.stamps(), shard.is_open(), []
        for name, (_, stamp) in wanted.items():
            if held.get(name) == stamp:
                continue
            if name not in held and not is_open:
                suspended.append(name)
                continue
            experiment = experiments.get(connection, name)
            if name not in held:
                self._load(connection, experiment)  # new, so the stream has nothing of it
            elif held[name].startswith(f"{experiment.id}:{experiment.generation}:"):
                loading.advise(self._store, experiment, advice.of(connection, experiment))
                loading.publish(self._store, experiment)
            else:
                loading.suspend(self._store, experiment)
                suspended.append(name)
        return suspended

    def _load(self, connection: Connection, experiment: Experiment) -> None:
        if experiment.definition.state == "archived":
            loading.publish(self._store, experiment)
        else:
            counts = totals.read(connection, experiment).counts
            loading.load(
                self._store,
                experiment,
                counts,
                advice.of(connection, experiment),
                self._pages(connection, experiment),
            )

    def _pages(self, connection: Connection, experiment: Experiment) -> Iterator[loading.Page]:
        marked_since_ms = self._clock() - experiment.mark_ms
        for page in records.pages(connection, experiment):
            yield loading.Page(
                users={
                    self._signer.user_hash(record.user_id): record.assignment
                    for record in page
                    if record.user_id is not None
                },
                marks={
                    record.nonce.to_bytes(8): record.decided_at_ms + experiment.mark_ms
                    for record in page
                    if record.reward is not None and record.decided_at_ms >= marked_since_ms
                },
            )
