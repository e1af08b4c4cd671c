"""One node from start to stop: it binds the port, then starts Redis, the writer and the web server."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException

from whicharm.runtime import children, folder, keyfile, listening, private_redis, wiring
from whicharm.runtime.settings import Settings
from whicharm.runtime.supervisor import Supervisor
from whicharm.web.auth import Keys

# The workers of a `serve` that was killed hold its port while they finish their requests.
_ORPHAN_SECONDS = 20


def run(settings: Settings, host: str, port: int, workers: int, ready: Callable[[str, Keys], None]) -> None:
    keyfile.check_source(settings)
    if settings.redis_url is None:
        private_redis.program()  # fails early if Redis is not installed
    # The database holds user ids and the signing secret, so no other user may read our files.
    os.umask(0o077)
    redis_folder = settings.data_dir / private_redis.FOLDER_NAME
    with ExitStack() as stack:
        patience_seconds = _ORPHAN_SECONDS if folder.abandoned(settings.data_dir) else 0
        listener = stack.enter_context(listening.reserve(host, port, patience_seconds))
        note_url = stack.enter_context(folder.held(settings.data_dir))
        keys = keyfile.effective_keys(settings)
        redis_url = settings.redis_url or stack.enter_context(private_redis.address(redis_folder))
        supervisor = stack.enter_context(Supervisor())
        # Before the children stop, so that a late caller is refused and not left waiting.
        stack.callback(listening.release, listener)

        if settings.redis_url is None:
            private_redis.start(supervisor, redis_folder, redis_url)
        installation = wiring.prepare(settings, redis_url)
        supervisor.start(children.writer(settings, redis_url, installation))
        web_server = children.web_server(settings, redis_url, installation, keys, listener.fileno(), workers)
        supervisor.start(web_server)
        supervisor.watch(until=lambda: answers(listener))

        url = f"http://{authority(listener)}"
        ready(url, keys)
        note_url(url)
        supervisor.keep_alive()


def authority(listener: socket.socket) -> str:
    """Returns the `host:port` at which a caller on this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def answers(listener: socket.socket) -> bool:
    connection = HTTPConnection(authority(listener), timeout=0.5)
    with closing(connection), suppress(OSError, HTTPException):
        connection.request("GET", "/healthz")
        return connection.getresponse().status == 200
    return False
