"""Runs commands and scripts on Redis, and turns every way in which that fails into one exception."""

import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import redis
from redis.exceptions import NoScriptError, RedisError

Argument = bytes | str | int | float

TIMEOUT_SECONDS = 1.5


class Unavailable(Exception):
    """Redis cannot take this now. A script that timed out may still have run."""


@cache
def _script(name: str) -> tuple[str, bytes]:
    source = (files("whicharm.live") / "scripts" / f"{name}.lua").read_bytes()
    return hashlib.sha1(source, usedforsecurity=False).hexdigest(), source


def connect(url: str) -> "Store":
    # A client made from a URL never retries, so no script runs twice.
    return Store(
        redis.Redis.from_url(url, socket_timeout=TIMEOUT_SECONDS, socket_connect_timeout=TIMEOUT_SECONDS)
    )


class Store:
    def __init__(self, client: redis.Redis) -> None:
        self._client: Any = client

    def command(self, *words: Argument) -> Any:
        try:
            return self._client.execute_command(*words)
        except RedisError as error:
            raise Unavailable(str(error)) from error

    def run(self, script: str, keys: Sequence[bytes], arguments: Sequence[Argument] = ()) -> Any:
        digest, source = _script(script)
        try:
            return self.command("EVALSHA", digest, len(keys), *keys, *arguments)
        except Unavailable as error:
            if not isinstance(error.__cause__, NoScriptError):
                raise
        return self.command("EVAL", source, len(keys), *keys, *arguments)

    def close(self) -> None:
        self._client.close()
