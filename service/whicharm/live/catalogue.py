"""A worker's copy of the experiments. Every script checks the copy's stamp, so it is never served stale."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import msgspec

from whicharm.live import keys
from whicharm.live.calls import Call, Steps
from whicharm.live.store import Unavailable
from whicharm.model.experiment import Experiment, shard_of_id, shard_of_name
from whicharm.problems import Problem, unavailable, unknown_decision, unknown_experiment

T = TypeVar("T")
Reference = str | int  # an experiment's name or id

_ATTEMPTS = 5
_LOADING = "it is being loaded from the history"
# In an outage, this spares SQL a query for each request.
_RECENT_SECONDS = 0.05


class Changed(Exception):
    """Redis holds another stamp for the experiment."""


class Record(Protocol):
    """The experiments as SQL last had them."""

    def refresh(self, max_age_seconds: float) -> bool: ...

    def catch_up(self) -> bool: ...

    def get(self, reference: Reference) -> Experiment | None: ...


class Catalogue:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._known: dict[Reference, Experiment] = {}

    def with_current(self, reference: Reference, act: Callable[[Experiment], Steps[T]]) -> Steps[T]:
        """Calls `act`, which raises Changed unless Redis accepts the stamp, on the current experiment."""
        experiment = self._known.get(reference) or (yield from self._fetch(reference))
        for _ in range(_ATTEMPTS):
            try:
                return (yield from act(experiment))
            except Changed:
                experiment = yield from self._fetch(reference)
        raise Unavailable(_LOADING)

    def without_redis(self, reference: Reference) -> Experiment:
        fresh = self._record.refresh(_RECENT_SECONDS) and (
            self._record.get(reference) or self._record.catch_up()
        )
        if found := self._record.get(reference) or (not fresh and self._known.get(reference)):
            return found
        raise _unknown(reference) if fresh else unavailable("Neither Redis nor the database answers.")

    def _fetch(self, reference: Reference) -> Steps[Experiment]:
        if isinstance(reference, str):
            shard, arguments = keys.of_shard(shard_of_name(reference)), (reference, "")
        else:
            shard, arguments = keys.of_shard(shard_of_id(reference)), ("", str(reference))
        status, *found = yield Call("find", (shard.status, shard.stamps, shard.experiments), arguments)
        if status == b"loading" or (status == b"absent" and self._is_recorded(reference)):
            raise Unavailable(_LOADING)
        if status == b"absent":
            self._known.pop(reference, None)
            raise _unknown(reference)
        experiment = msgspec.json.decode(found[0], type=Experiment)
        self._known[experiment.name] = self._known[experiment.id] = experiment
        return experiment

    def _is_recorded(self, reference: Reference) -> bool:
        """Tells a Redis that is behind from a deletion. Made-up names cost SQL next to nothing."""
        self._record.refresh(_RECENT_SECONDS)
        if not (self._record.get(reference) or reference in self._known):
            return False
        return not self._record.catch_up() or self._record.get(reference) is not None


def _unknown(reference: Reference) -> Problem:
    return unknown_experiment(reference) if isinstance(reference, str) else unknown_decision()
