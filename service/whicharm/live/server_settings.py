"""What Redis says of its own settings."""

from contextlib import suppress
from typing import Any, NamedTuple

from redis.exceptions import ResponseError

from whicharm.live.store import Store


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
