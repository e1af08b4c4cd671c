"""A worker's copy of the experiments. Every script checks the copy's stamp, so it is never served stale."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from whicharm.live import keys
from whicharm.live.store import Store, Unavailable
from whicharm.model.experiment import Experiment, shard_of_id, shard_of_name
from whicharm.problems import unknown_decision, unknown_experiment

T = TypeVar("T")
Reference = str | int  # an experiment's name or id

_ATTEMPTS = 5


class Changed(Exception):
    """Redis holds another stamp for the experiment."""


class Catalogue:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[Reference, Experiment] = {}

    def with_current(self, reference: Reference, act: Callable[[Experiment], T]) -> T:
        """Calls `act`, which raises Changed unless Redis accepts the stamp, on the current experiment."""
        experiment = self._known.get(reference) or self._fetch(reference)
        for _ in range(_ATTEMPTS):
            try:
                return act(experiment)
            except Changed:
                experiment = self._fetch(reference)
        raise Unavailable("the experiment is being loaded from the history")

    def _fetch(self, reference: Reference) -> Experiment:
        by_name = isinstance(reference, str)
        shard = keys.of_shard(
            shard_of_name(reference) if isinstance(reference, str) else shard_of_id(reference)
        )
        arguments = (reference, "") if by_name else ("", reference)
        status, *found = self._store.run("find", (shard.status, shard.stamps, shard.experiments), arguments)
        if status == b"loading":
            raise Unavailable("the experiment is being loaded from the history")
        if status == b"absent":
            self._known.pop(reference, None)
            raise unknown_experiment(str(reference)) if by_name else unknown_decision()
        experiment = msgspec.json.decode(found[0], type=Experiment)
        self._known[experiment.name] = self._known[experiment.id] = experiment
        return experiment
