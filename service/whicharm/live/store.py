"""Runs commands and scripts on Redis, and raises Unavailable for every kind of failure."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from hiredis import pack_command
from redis import Redis, RedisCluster
from redis.exceptions import NoScriptError, ReadOnlyError, RedisClusterException, RedisError, ResponseError

from whicharm.live import threads, topologies
from whicharm.live.calls import Argument, Call

log = logging.getLogger(__name__)

T = TypeVar("T")

_FAILURES = (RedisError, RedisClusterException, OSError)
# A failure this slow opens the circuit breaker, so that later requests do not wait for it too.
_SLOW_SECONDS = 0.1
_LATELY_SECONDS = 10
_DISCOVERY_SECONDS = topologies.TIMEOUT_SECONDS + 0.2
# Asked beside a script, since some managed servers refuse INFO inside one.
_ASK_REPLICATION = "INFO", "replication"
_REPLICATION_ID = re.compile(rb"master_replid:(\w+)")


class Unavailable(Exception):
    """Redis cannot take this now. A script that timed out may still have run."""


class Waited(NamedTuple):
    replies: list[Any]
    acknowledged: int  # how many replicas have the writes
    replication_id: bytes  # of the primary, after the calls


def connect(url: str) -> "Store":
    return Store(partial(topologies.client, topologies.parse(url)))


class CircuitBreaker:
    """Remembers the servers that have timed out, so that requests fail at once until they answer again."""

    def __init__(self) -> None:
        self._reasons: dict[str, str] = {}  # by server
        self._opening = threading.Lock()
        self._failed_at = -math.inf
        self.is_shut_down = threading.Event()

    @property
    def has_failed_lately(self) -> bool:
        return time.monotonic() - self._failed_at < _LATELY_SECONDS

    def call(self, send: Callable[[], T], server: Callable[[], str], probe: Callable[[], object]) -> T:
        """Returns `send()`, or raises Unavailable. `server()` names the server that `send` talks to.

        After a slow failure, calls to that server fail at once, until `probe` succeeds in the background.
        """
        if self._reasons and (reason := self._reasons.get(server())):
            raise Unavailable(reason)
        started = time.monotonic()
        try:
            return send()
        except _FAILURES as error:
            if not isinstance(error, NoScriptError):
                self._failed_at = time.monotonic()
            if time.monotonic() - started > _SLOW_SECONDS and not isinstance(error, ResponseError):
                self._open(server(), _why(error), probe)
            raise Unavailable(_why(error)) from error

    def _open(self, server: str, reason: str, probe: Callable[[], object]) -> None:
        with self._opening:
            if server in self._reasons:
                return
            self._reasons[server] = reason
        log.warning("Redis does not answer: %s", reason)
        threads.start("waits for Redis", self._close_once_it_answers, server, probe)

    def _close_once_it_answers(self, server: str, probe: Callable[[], object]) -> None:
        while not self.is_shut_down.is_set():
            with suppress(*_FAILURES):
                probe()
                log.info("Redis answers again")
                break
            self.is_shut_down.wait(0.1)
        del self._reasons[server]


class Store:
    """A Redis of any topology, behind a circuit breaker."""

    def __init__(self, make_client: Callable[[], Any]) -> None:
        self._make_client = make_client
        self._client: Any = None
        self._breaker = CircuitBreaker()

    def command(self, *words: Argument) -> Any:
        return self._guarded(_key(words), lambda: self._execute(words))

    def run(
        self,
        script: str,
        keys: Sequence[bytes],
        arguments: Mapping[str, Argument] | None = None,
        items: Sequence[Argument] = (),
    ) -> Any:
        call = Call(script, keys, arguments or {}, items)
        try:
            return self.command(*call.by_digest())
        except Unavailable as error:
            if not isinstance(error.__cause__, NoScriptError):
                raise
        return self.command(*call.in_full())

    def run_all(self, calls: Sequence[Call]) -> list[Any]:
        """Returns each call's reply, or an Unavailable. Except in a Cluster, the calls are pipelined."""
        if not calls or not self.is_one_server:
            return [self._attempt(call) for call in calls]
        return self.run_and_wait(calls, 0, 0).replies

    def run_and_wait(self, calls: Sequence[Call], replicas: int, timeout_ms: int) -> Waited:
        """Runs calls on one primary, and then waits until `replicas` of its replicas have the writes."""
        waiting = [_ASK_REPLICATION, ("WAIT", replicas, timeout_ms)] if timeout_ms else []
        commands = [call.by_digest() for call in calls] + waiting
        try:
            replies = self.on_primary_of(calls[0].keys[0], lambda primary: _pipelined(primary, commands))
        except Unavailable as error:
            return Waited([error] * len(calls), 0, b"")
        acknowledged, info = (replies.pop(), replies.pop()) if waiting else (0, b"")
        for place, reply in enumerate(replies):
            if isinstance(reply, NoScriptError):
                replies[place], acknowledged = self._attempt(calls[place]), 0
            elif isinstance(reply, Exception):
                self._leave_if_demoted(reply)
                replies[place] = Unavailable(_why(reply))
        # Some managed servers refuse WAIT.
        return Waited(replies, 0 if isinstance(acknowledged, Exception) else acknowledged, _id_in(info))

    def replication_id(self, key: bytes) -> bytes:
        """Returns an id of the key's primary that changes at each failover. Empty if INFO is refused."""
        return _id_in(self.on_primary_of(key, lambda primary: _pipelined(primary, [_ASK_REPLICATION]))[0])

    @property
    def is_one_server(self) -> bool:
        """Whether Redis is not a Cluster, so that calls can be pipelined. False until the client is made."""
        return isinstance(self._client, Redis)

    def server_of(self, key: Argument) -> str:
        """Returns the name of the key's primary in a Cluster, or an empty string elsewhere."""
        if isinstance(self._client, RedisCluster):
            with suppress(*_FAILURES):
                return str(self._client.get_node_from_key(key).name)  # type: ignore[no-untyped-call]
        return ""

    def on_primary_of(self, key: bytes, ask: Callable[[Any], T]) -> T:
        def send() -> T:
            client = self._connected()
            if isinstance(client, RedisCluster):
                return ask(client.get_redis_connection(client.get_node_from_key(key)))  # type: ignore[no-untyped-call]
            return ask(client)

        return self._guarded(key, send)

    def on_each_primary(self, ask: Callable[[Any], Any]) -> list[Any]:
        try:
            client = self._connected()
            if isinstance(client, RedisCluster):
                return [ask(client.get_redis_connection(node)) for node in client.get_primaries()]  # type: ignore[no-untyped-call]
            return [ask(client)]
        except _FAILURES as error:
            raise Unavailable(str(error)) from error

    def close(self) -> None:
        self._breaker.is_shut_down.set()
        if self._client is not None:
            self._client.close()

    def _attempt(self, call: Call) -> Any:
        try:
            return self.run(call.script, call.keys, call.arguments, call.items)
        except Unavailable as error:
            return error

    def _guarded(self, key: Argument, send: Callable[[], T]) -> T:
        try:
            return self._breaker.call(
                send, lambda: self.server_of(key), lambda: self._connected().execute_command("EXISTS", key)
            )
        except Unavailable as error:
            self._leave_if_demoted(error.__cause__)
            raise

    def _leave_if_demoted(self, error: BaseException | None) -> None:
        """Drops the idle connections if the error shows that their server has become a replica.

        A managed Redis fails over by pointing its name at the new primary, which only a new connection finds.
        """
        if isinstance(error, ReadOnlyError) and self.is_one_server:
            self._client.connection_pool.disconnect(inuse_connections=False)

    def _connected(self) -> Any:
        """Returns the client, made on first use so that a worker can start while a Cluster is down."""
        if self._client is None:
            self._client = self._make_client()
        return self._client

    def _execute(self, words: Sequence[Argument]) -> Any:
        """Runs a command. For 10 s after an error, a Cluster's commands run in a thread with a deadline.

        RedisCluster then rediscovers its nodes, which can take several timeouts.
        """
        client = self._connected()
        if not self._breaker.has_failed_lately or not isinstance(client, RedisCluster):
            return client.execute_command(*words)
        helper = ThreadPoolExecutor(1)
        try:
            return helper.submit(client.execute_command, *words).result(_DISCOVERY_SECONDS)
        except TimeoutError:
            raise TimeoutError("Timeout asking the Cluster for its layout") from None
        finally:
            helper.shutdown(wait=False)


def _pipelined(client: Any, commands: list[Any]) -> list[Any]:
    """Sends the commands in one write, and returns the reply or the error of each.

    redis-py's own pipeline packs slowly, and writes 6 KB at a time, which costs Redis an fsync each.
    """
    connection, replies = client.connection_pool.get_connection(), []
    try:
        connection.send_packed_command([b"".join(map(pack_command, commands))])
        for _ in commands:
            try:
                replies.append(connection.read_response())
            except ResponseError as error:
                replies.append(error)
        return replies
    except BaseException:
        connection.disconnect()  # or its next user would read these replies
        raise
    finally:
        client.connection_pool.release(connection)


def _id_in(info: bytes | Exception) -> bytes:
    found = _REPLICATION_ID.search(info) if isinstance(info, bytes) else None
    return found[1] if found else b""


def _key(words: Sequence[Argument]) -> Argument:
    return words[3 if words[0] in ("EVAL", "EVALSHA") else min(1, len(words) - 1)]


def _why(error: Exception) -> str:
    """Returns only the start of an error's text, since the rest may quote a command that holds a user id."""
    return str(error).partition("\n")[0][:200].rstrip(".")
