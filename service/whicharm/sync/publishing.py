"""Puts into Redis what the history says of a shard's experiments. Callers hold the shard's SQL lock."""

import logging
from collections.abc import Iterator

from sqlalchemy import Connection

from whicharm.history import advice, experiments, records, rewards, totals
from whicharm.live import loading
from whicharm.live.loading import Page
from whicharm.live.shards import Shard
from whicharm.live.store import Store
from whicharm.model.clock import Clock
from whicharm.model.experiment import Experiment
from whicharm.model.ids import Signer, event_hash

log = logging.getLogger(__name__)


class Publisher:
    def __init__(self, store: Store, signer: Signer, clock: Clock) -> None:
        self._store = store
        self._signer = signer
        self._clock = clock

    def update(self, connection: Connection, shard: Shard) -> tuple[list[str], list[str]]:
        """Gives the names that need a load: new ones, and those that must wait for the stream to drain."""
        wanted = experiments.stamps(connection, shard.number)
        shard.keep_only({name: experiment_id for name, (experiment_id, _) in wanted.items()})
        held, is_open = shard.stamps(), shard.is_open()
        new: list[str] = []
        suspended: list[str] = []
        for name, (_, stamp) in wanted.items():
            if name not in held:
                (new if is_open else suspended).append(name)
            elif held[name] != stamp:
                experiment = experiments.get(connection, name)
                if held[name].startswith(f"{experiment.id}:{experiment.generation}:"):
                    self.advise(connection, experiment)
                    loading.publish(self._store, experiment)
                else:
                    loading.suspend(self._store, experiment)
                    suspended.append(name)
        return new, suspended

    def advise(self, connection: Connection, experiment: Experiment) -> None:
        loading.advise(self._store, experiment, advice.of(connection, experiment, self._clock()))

    def load(self, connection: Connection, name: str) -> None:
        experiment, now_ms = experiments.get(connection, name), self._clock()
        if experiment.definition.state == "archived":
            loading.publish(self._store, experiment)
            return
        counts, pages = (
            totals.read(connection, experiment).counts,
            _pages(connection, experiment, self._signer, now_ms),
        )
        loading.load(self._store, experiment, counts, advice.of(connection, experiment, now_ms), pages)
        if counts.trials.any():
            log.info("Loaded %s into Redis from the history", name)


def _pages(connection: Connection, experiment: Experiment, signer: Signer, now_ms: int) -> Iterator[Page]:
    since_ms, adding = now_ms - experiment.mark_ms, experiment.definition.aggregate == "sum"
    for page in records.pages(connection, experiment):
        marked = rewards.between(
            connection, experiment, max(page[0].decided_at_ms, since_ms), page[-1].decided_at_ms
        )
        yield Page(
            users={
                signer.user_hash(each.user_id): each.assignment for each in page if each.user_id is not None
            },
            marks={
                each.nonce.to_bytes(8) + event_hash(each.event_id): each.decided_at_ms + experiment.mark_ms
                for each in marked
                if each.rewarded_at_ms <= each.decided_at_ms + experiment.window_ms
            },
            sums={
                each.nonce.to_bytes(8): each.reward
                for each in page
                if adding and each.reward is not None and each.decided_at_ms >= since_ms
            },
        )
