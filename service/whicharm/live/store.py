"""Runs commands and scripts on Redis, and turns every way in which that fails into one exception."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from hiredis import pack_command
from redis import Redis, RedisCluster
from redis.exceptions import NoScriptError, RedisClusterException, RedisError, ResponseError

from whicharm.live import topologies
from whicharm.live.calls import Argument, Call

log = logging.getLogger(__name__)

_FAILURES = (RedisError, RedisClusterException, OSError)
# A failure that took this long is not worth meeting again on a request's time.
_SLOW_SECONDS = 0.1
_WARY_SECONDS = 10
_WARY_TIMEOUT_SECONDS = topologies.TIMEOUT_SECONDS + 0.2


class Unavailable(Exception):
    """Redis cannot take this now. A script that timed out may still have run."""


def connect(url: str) -> "Store":
    return Store(partial(topologies.client, topologies.parse(url)))


class Store:
    def __init__(self, make_client: Callable[[], Any]) -> None:
        self._make_client = make_client
        self._client: Any = None
        self._silent: dict[str, str] = {}  # the servers that requests do not wait for, and why
        self._closed = threading.Event()
        self._wary_until = 0.0

    def command(self, *words: Argument) -> Any:
        return self._guarded(words, lambda: self._execute(words))

    def run(self, script: str, keys: Sequence[bytes], arguments: Sequence[Argument] = ()) -> Any:
        call = Call(script, keys, arguments)
        try:
            return self.command(*call.by_digest())
        except Unavailable as error:
            if not isinstance(error.__cause__, NoScriptError):
                raise
        return self.command(*call.in_full())

    def run_all(self, calls: Sequence[Call]) -> list[Any]:
        """Each reply, or the Unavailable in its place. One server takes all with one trip and one fsync."""
        # A Cluster's pipeline may send a command again after a failure.
        if len(calls) < 2 or not isinstance(self._client, Redis):
            return [self._attempt(call) for call in calls]
        commands = [call.by_digest() for call in calls]
        try:
            replies = self._guarded(commands[0], lambda: _pipelined(self._client, commands))
        except Unavailable as error:
            return [error] * len(calls)
        return [
            self._attempt(call)
            if isinstance(reply, NoScriptError)
            else Unavailable(_why(reply))
            if isinstance(reply, Exception)
            else reply
            for call, reply in zip(calls, replies, strict=True)
        ]

    def on_each_primary(self, ask: Callable[[Any], Any]) -> list[Any]:
        try:
            client = self._connected()
            if isinstance(client, RedisCluster):
                return [ask(client.get_redis_connection(node)) for node in client.get_primaries()]  # type: ignore[no-untyped-call]
            return [ask(client)]
        except _FAILURES as error:
            raise Unavailable(str(error)) from error

    def close(self) -> None:
        self._closed.set()
        if self._client is not None:
            self._client.close()

    def _attempt(self, call: Call) -> Any:
        try:
            return self.run(*call)
        except Unavailable as error:
            return error

    def _guarded(self, words: Sequence[Argument], send: Callable[[], Any]) -> Any:
        if self._silent and (why := self._silent.get(self._server(words))):
            raise Unavailable(why)
        started = time.monotonic()
        try:
            return send()
        except _FAILURES as error:
            if not isinstance(error, NoScriptError):
                self._wary_until = time.monotonic() + _WARY_SECONDS
            if time.monotonic() - started > _SLOW_SECONDS and not isinstance(error, ResponseError):
                self._avoid(words, _why(error))
            raise Unavailable(_why(error)) from error

    def _connected(self) -> Any:
        """Made on first use, so that a worker can start while a Cluster is down."""
        if self._client is None:
            self._client = self._make_client()
        return self._client

    def _execute(self, words: Sequence[Argument]) -> Any:
        """After a failure, a Cluster's client has the next caller ask server after server for the layout."""
        client = self._connected()
        if time.monotonic() > self._wary_until or not isinstance(client, RedisCluster):
            return client.execute_command(*words)
        helper = ThreadPoolExecutor(1)
        try:
            return helper.submit(client.execute_command, *words).result(_WARY_TIMEOUT_SECONDS)
        except TimeoutError:
            raise TimeoutError("Timeout asking the Cluster for its layout") from None
        finally:
            helper.shutdown(wait=False)

    def _server(self, words: Sequence[Argument]) -> str:
        if isinstance(self._client, RedisCluster):
            with suppress(*_FAILURES):
                return str(self._client.get_node_from_key(_key(words)).name)  # type: ignore[no-untyped-call]
        return ""

    def _avoid(self, words: Sequence[Argument], why: str) -> None:
        server = self._server(words)
        if self._silent.setdefault(server, why) is why:
            log.warning("Redis does not answer: %s", why)
            threading.Thread(target=self._await, args=(server, _key(words)), daemon=True).start()

    def _await(self, server: str, key: Argument) -> None:
        while not self._closed.is_set():
            with suppress(*_FAILURES):
                self._connected().execute_command("EXISTS", key)
                log.info("Redis answers again")
                break
            self._closed.wait(0.1)
        del self._silent[server]


def _pipelined(client: Any, commands: list[Any]) -> list[Any]:
    """redis-py's pipeline sends 6 KB at a time, each with its own fsync, and is slow to pack them."""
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


def _key(words: Sequence[Argument]) -> Argument:
    return words[3 if words[0] in ("EVAL", "EVALSHA") else 1]


def _why(error: Exception) -> str:
    """Some errors go on to quote the command, which can hold a user id."""
    return str(error).partition("\n")[0][:200].rstrip(".")
