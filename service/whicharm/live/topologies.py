"""Makes the Redis client that a URL's scheme asks for. No client retries, so no script runs twice."""

import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from redis import Redis, RedisCluster, RedisError, ResponseError, Sentinel
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.connection import Connection, ConnectionPool, SSLConnection, UnixDomainSocketConnection, parse_url
from redis.retry import Retry
from redis.sentinel import SentinelConnectionPool

from whicharm.live import threads

# Long enough for a slow fsync, and short enough that a fallback comes within 2 seconds.
TIMEOUT_SECONDS = 1.2
_SENTINEL_TIMEOUT_SECONDS = 0.25
_DEFAULT_PORTS = {"sentinel": 26379, "cluster": 6379}


@dataclass(frozen=True)
class Address:
    topology: str  # "", "sentinel" or "cluster"
    hosts: list[tuple[str, int]]
    primary: str  # the name that the sentinels know it by
    options: dict[str, Any] = field(repr=False)


class UnusableOption(ValueError):
    """The URL's query has an option that the client does not take. The message is the option's name."""


def parse(url: str) -> Address:
    """Returns the address that a Redis URL describes, or raises ValueError."""
    parts = urlsplit(url.replace("[", "%5B").replace("]", "%5D"))
    scheme, _, topology = parts.scheme.partition("+")
    if not topology:
        return Address("", [], "", _options(url))
    if topology not in _DEFAULT_PORTS or scheme == "unix":
        raise ValueError("unknown scheme")
    credentials, at, listed = parts.netloc.rpartition("@")
    places = [urlsplit("//" + host.replace("%5B", "[").replace("%5D", "]")) for host in listed.split(",")]
    primary, _, database = parts.path.strip("/").partition("/")
    if not all(place.hostname for place in places) or bool(primary) != (topology == "sentinel"):
        raise ValueError("a host or the primary's name is missing")
    extra_options = ("sentinel_username", "sentinel_password") if topology == "sentinel" else ()
    options = _options(f"{scheme}://{credentials}{at}/{database}?{parts.query}", extra_options)
    encrypted = options.pop("connection_class", None) is SSLConnection
    hosts = [(str(place.hostname), place.port or _DEFAULT_PORTS[topology]) for place in places]
    return Address(topology, hosts, primary, options | {"ssl": encrypted})


def _options(url: str, also_allowed: tuple[str, ...] = ()) -> dict[str, Any]:
    """Returns a URL's redis-py options. Accepts `ssl=true` and `family=0`, which providers often add."""
    read: Callable[[str], dict[str, Any]] = parse_url
    options = read(url)
    kind = options.get("connection_class", Connection)
    ssl = options.get("ssl", "").lower()
    if ssl in ("true", "1") and kind is not UnixDomainSocketConnection:
        options["connection_class"] = kind = SSLConnection
        del options["ssl"]
    elif ssl in ("false", "0") and kind is not SSLConnection:
        del options["ssl"]
    if options.get("family") == "0":  # IPv4 or IPv6, which is what Python tries anyway
        del options["family"]
    for name in options.keys() - {"connection_class", *also_allowed}:
        try:
            ConnectionPool(kind, **{name: options[name]}).make_connection()  # which does not connect yet
        except (TypeError, RedisError):
            raise UnusableOption(name) from None
    return options


def client(address: Address) -> Any:
    """Returns a client for the address. Only a Cluster's client connects at once."""
    options = _timeouts(TIMEOUT_SECONDS) | address.options
    options |= {"retry": Retry(NoBackoff(), 0), "protocol": 2, "decode_responses": False}
    if address.topology == "cluster":
        nodes = [ClusterNode(*host) for host in address.hosts]  # type: ignore[no-untyped-call]
        # The URL's names are kept, since every node may come back at a new address behind them.
        return RedisCluster(
            startup_nodes=nodes, dynamic_startup_nodes=False, require_full_coverage=False, **options
        )
    if address.topology == "sentinel":
        return _through_sentinels(address, options)
    return Redis.from_pool(ConnectionPool(**options))


def listed_replicas(primary: Any, in_cluster: bool) -> int | None:
    """Returns how many replicas the sentinels or the Cluster list, down or not; None if there is no list."""
    if in_cluster:
        return _replicas_in_cluster(primary)
    pool = primary.connection_pool
    if not isinstance(pool, SentinelConnectionPool):
        return None
    counts = []
    for sentinel in pool.sentinel_manager.sentinels:
        with suppress(RedisError):
            counts.append(int(sentinel.sentinel_master(pool.service_name)["num-slaves"]))
    return max(counts, default=None)


def _replicas_in_cluster(primary: Any) -> int | None:
    """Counts the primary's replicas in CLUSTER NODES, since managed services may refuse CLUSTER REPLICAS."""
    try:
        listing = primary.execute_command("CLUSTER", "NODES")
    except ResponseError:
        return None
    nodes = [line.split()[:4] for line in listing.splitlines()]
    own_ids = {node_id for node_id, _, flags, _ in nodes if b"myself" in flags}
    return sum(primary_id in own_ids for *_, primary_id in nodes)


def _timeouts(seconds: float) -> dict[str, Any]:
    return {"socket_timeout": seconds, "socket_connect_timeout": seconds}


def _through_sentinels(address: Address, options: dict[str, Any]) -> Any:
    credentials = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    tls = {name: value for name, value in options.items() if name.startswith("ssl")}
    timeouts = _timeouts(_SENTINEL_TIMEOUT_SECONDS) | {"retry": options["retry"]}
    sentinel = Sentinel(address.hosts, sentinel_kwargs=credentials | tls | timeouts)
    if not options["ssl"]:
        del options["ssl"]
    primary = sentinel.master_for(address.primary, **options)
    threads.start("follows the sentinels", _follow, weakref.ref(primary))
    return primary


def _follow(primary: Callable[[], Any]) -> None:
    """Keeps asking the sentinels for the primary, so that the client stops writing to a demoted one.

    `primary` is a weak reference to the client. Returns once the client is gone.
    """
    while (current := primary()) is not None:
        with suppress(RedisError):
            current.connection_pool.get_master_address()
        del current
        time.sleep(0.5)
