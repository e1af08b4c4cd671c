"""Counts the choices that were `unavailable`, for the health check of that name.

Such a choice logs no event, so each worker adds them up, and logs its sums in the background.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress

from whicharm.live import keys
from whicharm.live.calls import Argument
from whicharm.live.store import Store, Unavailable
from whicharm.model import events
from whicharm.model.experiment import Experiment, new_token, shard_of_id
from whicharm.model.requests import Decision
from whicharm.problems import Problem

_IN_THE_EXPERIMENT = frozenset(("policy", "sticky", "deferred", "unavailable"))


class UnavailableTally:
    def __init__(self) -> None:
        self._by_name: dict[str, events.Choices] = {}
        # The experiments in which this worker has had such a choice. The rest cost no event.
        self._affected: set[int] = set()
        self._lock = threading.Lock()

    def add(self, experiment: Experiment, answers: Sequence[Decision | Problem]) -> None:
        reasons = [each.reason for each in answers if isinstance(each, Decision)]
        if unavailable := reasons.count("unavailable"):
            self._affected.add(experiment.id)
        # With a variant switched off, the count starts earlier, so that it goes on after a restart.
        elif experiment.id not in self._affected and len(experiment.enabled) == experiment.id_count:
            return
        with self._lock:
            tally = self._by_name.setdefault(experiment.name, events.Choices(experiment.id, 0, 0))
            tally.choices += sum(reason in _IN_THE_EXPERIMENT for reason in reasons)
            tally.unavailable += unavailable

    def log(self, store: Store) -> None:
        """Logs the sums so far. They are dropped if Redis is down, since the check needs only a sample."""
        with self._lock:
            by_name, self._by_name = self._by_name, {}
        with suppress(Unavailable):
            for name, tally in by_name.items():
                if tally.choices:
                    shard, event = keys.of_shard(shard_of_id(tally.experiment_id)), events.encode(tally)
                    arguments: dict[str, Argument] = {"name": name, "token": new_token(), "event": event}
                    store.run("tally", (shard.stamps, shard.events), arguments)
