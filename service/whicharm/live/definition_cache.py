"""Caches experiments' definitions, so no request waits for SQL. Scripts detect a stale copy by its stamp."""

import time
from typing import Protocol

import msgspec

from whicharm.live import keys
from whicharm.live.calls import Call, Steps
from whicharm.live.lua import Reply
from whicharm.live.store import Unavailable
from whicharm.model.experiment import Experiment, shard_of_id, shard_of_name
from whicharm.problems import Problem, unavailable, unknown_decision, unknown_experiment

Reference = str | int  # an experiment's name or id

LOADING = "it is being loaded from the history"


class SqlDefinitions(Protocol):
    """A copy in memory of the experiments, as last read from SQL."""

    read_at: float  # on the monotonic clock: the copy has every change made before this time

    @property
    def is_current(self) -> bool: ...

    def get(self, reference: Reference) -> Experiment | None: ...

    def all(self) -> list[Experiment]: ...


class DefinitionCache:
    def __init__(self, sql: SqlDefinitions) -> None:
        self._sql = sql
        # Definitions fetched from Redis, and when. Each overrides SQL's copy until that is read again.
        self._fetched: dict[Reference, tuple[Experiment, float]] = {}

    def latest(self, reference: Reference) -> Experiment | None:
        fetched = self._fetched.get(reference)
        return fetched[0] if fetched and fetched[1] > self._sql.read_at else self._sql.get(reference)

    def prune(self) -> None:
        for reference, (_, fetched_at) in self._fetched.copy().items():
            if fetched_at <= self._sql.read_at:
                self._fetched.pop(reference, None)

    def without_redis(self, reference: Reference) -> Experiment:
        """Returns the cached experiment. If none, raises a Problem: unknown, or 503 if SQL's copy is old."""
        if experiment := self.latest(reference):
            return experiment
        raise _unknown(reference) if self._sql.is_current else _no_store()

    def all_without_redis(self, shard: int) -> list[Experiment]:
        if not self._sql.read_at:
            raise _no_store()
        return [experiment for experiment in self.in_sql() if experiment.shard == shard]

    def in_sql(self) -> list[Experiment]:
        return self._sql.all()

    def fetch(self, reference: Reference) -> Steps[Experiment]:
        """Reads the experiment from Redis, and caches it."""
        if isinstance(reference, str):
            shard = keys.of_shard(shard_of_name(reference))
            arguments = {"name": reference, "experiment_id": ""}
        else:
            shard = keys.of_shard(shard_of_id(reference))
            arguments = {"name": "", "experiment_id": str(reference)}
        known = self.latest(reference)
        tombstones = [keys.tombstone(known.id)] if known else []
        script_keys = shard.status, shard.stamps, shard.experiments, *tombstones
        status, *reply = yield Call("find", script_keys, arguments)
        # If a known experiment is absent and has no tombstone, Redis is behind SQL.
        if status == Reply.LOADING or (status == Reply.ABSENT and known):
            raise Unavailable(LOADING)
        if status != Reply.OK:
            raise _unknown(reference)
        experiment = msgspec.json.decode(reply[0], type=Experiment)
        self._fetched[experiment.name] = self._fetched[experiment.id] = experiment, time.monotonic()
        return experiment


def _unknown(reference: Reference) -> Problem:
    return unknown_experiment(reference) if isinstance(reference, str) else unknown_decision()


def _no_store() -> Problem:
    return unavailable("Neither Redis nor the database answers.")
