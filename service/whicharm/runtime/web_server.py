"""gunicorn, on a socket that the supervisor has bound."""

import asyncio
import gc
import os
import resource
import sys
from collections.abc import Callable
from contextlib import suppress

from gunicorn.app.base import BaseApplication
from gunicorn.asgi.protocol import ASGIProtocol
from gunicorn.workers.gasgi import ASGIWorker

from whicharm.runtime import logs
from whicharm.runtime.listener import BACKLOG
from whicharm.web.asgi import Application
from whicharm.web.shortcut import Shortcuts

_TICK_SECONDS = 0.2
_OPEN_FILES = 65_536


class _Worker(ASGIWorker):  # type: ignore[misc]
    """Puts the shortcut first, and as it stops, waits for requests but not for idle connections."""

    def handle_exit_signal(self) -> None:
        super().handle_exit_signal()
        for server in self.servers:
            server.close()

    async def _serve(self) -> None:
        shortcuts = Shortcuts(self.asgi.lane, lambda: ASGIProtocol(self), self.cfg.keepalive)
        for listener in self.sockets:
            self.servers.append(await self.loop.create_server(shortcuts, sock=listener.sock, backlog=BACKLOG))
        while self.alive and self.ppid == os.getppid():
            self.notify()
            await asyncio.sleep(_TICK_SECONDS)
        self.handle_exit_signal()
        deadline = self.loop.time() + self.cfg.graceful_timeout
        while (shortcuts.wind_down() or self.asgi.in_flight) and self.loop.time() < deadline:
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.05)  # for the last replies to leave their buffers


class WebServer(BaseApplication):  # type: ignore[misc]
    def __init__(
        self, create_app: Callable[[], Application], listener: int, workers: int, grace_seconds: int
    ) -> None:
        self._create_app = create_app
        self._options = {
            "bind": f"fd://{listener}",
            "workers": workers,
            "worker_class": _Worker,
            "graceful_timeout": grace_seconds,
            # Longer than the usual 60 s of a proxy or a pool, so that they close first and lose no request.
            "keepalive": 75,
            # The most allowed. A user id in a path takes up to 12 bytes a character, 3,072 in all.
            "limit_request_line": 8190,
            "control_socket_disable": True,
            # Paths hold user ids.
            "accesslog": None,
            "loglevel": "warning",
            "on_starting": lambda _: logs.configure(),
        }
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> Application:
        """Runs in each worker after the fork, so that none shares a connection or a random stream."""
        application = self._create_app()
        # Under the usual limit, a thousand idle connections would shut all others out.
        files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # macOS has a lower ceiling than it admits to
            resource.setrlimit(
                resource.RLIMIT_NOFILE,
                (max(files, min(most, _OPEN_FILES) if most > 0 else _OPEN_FILES), most),
            )
        # The loop gives the interpreter up at each read and write, and waits this long for a busy thread.
        sys.setswitchinterval(0.0005)
        # A full collection would otherwise walk all that was imported, in the middle of a request.
        gc.freeze()
        return application
