"""Asks Redis whether its settings are safe, and how many replicas it has."""

import time
from contextlib import suppress
from typing import Any, NamedTuple

from redis.exceptions import ReadOnlyError, ResponseError

from whicharm.live import keys, topologies
from whicharm.live.store import Store, Unavailable
from whicharm.model.experiment import ALL_SHARDS

# Without Sentinel or Cluster, a lost replica is still expected for this long: the default `repl-backlog-ttl`.
_REMEMBERED_SECONDS = 3600


class Findings(NamedTuple):
    faults: list[str]
    warnings: list[str]


def inspect(store: Store) -> Findings:
    """Checks each primary's settings. A fault stops `serve` from starting, and a warning is only logged."""
    faults, warnings = set(), set()
    for info in store.on_each_primary(_ask):
        if (policy := info.get("maxmemory_policy")) is None:
            warnings.add(
                "Redis does not answer INFO in full, so its replicas and its `maxmemory-policy` are unknown."
                " Allow INFO: any policy but noeviction loses counts, and so does an unseen failover."
            )
        elif policy != "noeviction":
            faults.add(f"Redis may evict counts: `maxmemory-policy` is {policy}. Set it to noeviction.")
        if int(str(info.get("redis_version", 7)).partition(".")[0]) < 7:
            faults.add(f"Redis is version {info['redis_version']}, and 7.0 or later is needed.")
        if not info.get("aof_enabled", 1) or info.get("appendfsync", "always") != "always":
            warnings.add(
                "A Redis crash can lose acknowledged events. Set `appendonly yes` and `appendfsync always`."
            )
        elif "appendfsync" not in info:
            warnings.add(
                "Redis does not answer CONFIG GET, so its `appendfsync` is unknown. Unless that is `always`,"
                " a Redis crash can lose acknowledged events."
            )
        if "waits" not in info:
            warnings.add(
                "Redis refuses WAIT. If it has replicas, every answer waits for SQL in their place, which is"
                " slower and fails while SQL is down. Allow WAIT."
            )
    return Findings(sorted(faults), sorted(warnings))


def _ask(server: Any) -> dict[str, Any]:
    info: dict[str, Any] = {}
    # A managed server or an ACL may refuse any of these.
    questions = server.info, lambda: server.config_get("appendfsync"), lambda: {"waits": server.wait(0, 1)}
    for question in questions:
        with suppress(ResponseError):
            info.update(question())
    return info


class Replication(NamedTuple):
    """How many replicas a primary has."""

    promotable: int  # those that a failover could make the primary, whether they are connected or not
    connected: int

    @property
    def all_connected(self) -> bool:
        return self.connected >= self.promotable


# Until the primary has answered, only SQL can confirm an event.
_UNKNOWN = Replication(1, 0)


class Replicas:
    """On `refresh`, asks each shard's primary for its replicas, and keeps the answers in `of_shard`.

    A silent primary keeps its last answer. Before its first, one unconnected replica is assumed.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.of_shard = [_UNKNOWN] * len(ALL_SHARDS)
        self._most_connected: dict[int, float] = {}  # when each count of connected replicas was last seen

    def refresh(self) -> None:
        by_server: dict[str, Replication] = {}
        for shard in ALL_SHARDS:
            key = keys.of_shard(shard).status
            with suppress(Unavailable):
                if (server := self._store.server_of(key)) not in by_server:
                    by_server[server] = self.of_shard[shard]  # kept if the server does not answer
                    by_server[server] = self._store.on_primary_of(key, self._ask)
                self.of_shard[shard] = by_server[server]

    def _ask(self, primary: Any) -> Replication:
        info: dict[str, Any] = {}
        with suppress(ResponseError):  # `serve` warns of a server that refuses it
            info = primary.info("default")
        if info.get("role") == "slave":  # the store then reconnects, before any write has to fail
            raise ReadOnlyError("the server has become a replica")
        listed = topologies.listed_replicas(primary, not self._store.is_one_server)
        # Where INFO does not say, WAIT finds out.
        connected, now = int(info.get("connected_slaves", listed or 0)), time.monotonic()
        if listed is None:
            self._most_connected[connected] = now
            last_seen = self._most_connected.copy()
            recent = (count for count, at in last_seen.items() if now - at < _REMEMBERED_SECONDS)
            # A backlog tells a new worker that the primary has had a replica.
            listed = max(*recent, int(info.get("repl_backlog_active", 0)))
        return Replication(max(listed, connected), connected)
