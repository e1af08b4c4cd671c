"""What Redis says of itself: whether its settings are safe, and how many replicas it has."""

import time
from contextlib import suppress
from typing import Any, NamedTuple

from redis.exceptions import ResponseError

from whicharm.live import keys, topologies
from whicharm.live.store import Store, Unavailable
from whicharm.model.experiment import SHARDS

# Where nothing lists a primary's replicas, one that has gone is waited for this long. Redis's default
# `repl-backlog-ttl` is the same.
_REMEMBERED_SECONDS = 3600


class Findings(NamedTuple):
    faults: list[str]
    warnings: list[str]


def inspect(store: Store) -> Findings:
    faults, warnings = set(), set()
    for said in store.on_each_primary(_ask):
        if (policy := said.get("maxmemory_policy")) is None:
            warnings.add(
                "Redis does not answer INFO in full, so its replicas and its `maxmemory-policy` are unknown."
                " Allow INFO: any policy but noeviction loses counts, and so does an unseen failover."
            )
        elif policy != "noeviction":
            faults.add(f"Redis may evict counts: `maxmemory-policy` is {policy}. Set it to noeviction.")
        if int(str(said.get("redis_version", 7)).partition(".")[0]) < 7:
            faults.add(f"Redis is version {said['redis_version']}, and 7.0 or later is needed.")
        if not said.get("aof_enabled", 1) or said.get("appendfsync", "always") != "always":
            warnings.add(
                "A Redis crash can lose acknowledged events. Set `appendonly yes` and `appendfsync always`."
            )
    return Findings(sorted(faults), sorted(warnings))


def _ask(server: Any) -> dict[str, Any]:
    said = {}
    # Managed servers often refuse CONFIG.
    for question in (server.info, lambda: server.config_get("appendfsync")):
        with suppress(ResponseError):
            said.update(question())
    return said


class Replication(NamedTuple):
    promotable: int
    connected: int

    @property
    def is_whole(self) -> bool:
        return self.connected >= self.promotable


# Until the primary has answered, only SQL can confirm an event.
_UNKNOWN = Replication(1, 0)


class Replicas:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.of_shard = [_UNKNOWN] * SHARDS
        self._most_connected: dict[int, float] = {}  # when each number of them was last seen

    def refresh(self) -> None:
        by_server: dict[str, Replication] = {}
        for shard in range(SHARDS):
            key = keys.of_shard(shard).status
            with suppress(Unavailable):
                if (server := self._store.server_of(key)) not in by_server:
                    by_server[server] = self.of_shard[shard]  # if it does not answer
                    by_server[server] = self._store.on_primary_of(key, self._ask)
                self.of_shard[shard] = by_server[server]

    def _ask(self, primary: Any) -> Replication:
        said: dict[str, Any] = {}
        with suppress(ResponseError):  # `serve` warns of a server that refuses it
            said = primary.info("default")
        connected, now = int(said.get("connected_slaves", 0)), time.monotonic()
        if (listed := topologies.listed_replicas(primary, bool(said.get("cluster_enabled")))) is None:
            self._most_connected[connected] = now
            recent = (
                count for count, at in self._most_connected.copy().items() if now - at < _REMEMBERED_SECONDS
            )
            # A backlog tells a new worker that the primary has had a replica.
            listed = max(*recent, int(said.get("repl_backlog_active", 0)))
        return Replication(max(listed, connected), connected)
