"""Runs gunicorn on a socket that the supervisor has bound. Each worker runs Whicharm's own HTTP server."""

import asyncio
import gc
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import uvloop
from gunicorn.app.base import BaseApplication
from gunicorn.workers.base import Worker

from whicharm.runtime import logs
from whicharm.web.prometheus import CounterTable
from whicharm.web.server.connection import Connections

_BACKLOG = 2048
_TICK_SECONDS = 0.2
_OPEN_FILES = 65_536


class _Worker(Worker):  # type: ignore[misc]
    """A gunicorn worker that runs our HTTP server. At SIGTERM it lets open connections finish."""

    def run(self) -> None:
        uvloop.run(self._serve(self.wsgi))

    async def _serve(self, connections: Connections) -> None:
        loop, terminated = asyncio.get_running_loop(), asyncio.Event()
        # gunicorn's own handler would be noticed a tick later, and new callers wait until the socket closes.
        loop.add_signal_handler(signal.SIGTERM, terminated.set)
        servers = [
            await loop.create_server(connections, sock=bound.sock, backlog=_BACKLOG) for bound in self.sockets
        ]
        while self.alive and not terminated.is_set() and self.ppid == os.getppid():
            self.notify()
            connections.expire()
            with suppress(TimeoutError):
                await asyncio.wait_for(terminated.wait(), _TICK_SECONDS)
        for server in servers:
            server.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(connections.wind_down(), self.cfg.graceful_timeout)


class WebServer(BaseApplication):  # type: ignore[misc]
    def __init__(
        self, create: Callable[[CounterTable], Connections], listener: int, workers: int, grace_seconds: int
    ) -> None:
        self._create_server = create
        # With rows to spare, since old and new workers overlap when gunicorn is told to replace them.
        self._counters = CounterTable(2 * workers + 8)
        self._options = {
            "bind": f"fd://{listener}",
            "workers": workers,
            "worker_class": _Worker,
            "graceful_timeout": grace_seconds,
            "control_socket_disable": True,
            "loglevel": "warning",
            "on_starting": lambda _: logs.configure(),
            "pre_fork": self._assign_counters,
        }
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def _assign_counters(self, master: Any, worker: Any) -> None:
        free = set(range(self._counters.rows)) - {other.counter_row for other in master.WORKERS.values()}
        self._counters.own_row = worker.counter_row = min(free, default=0)

    def load(self) -> Connections:
        """Builds the server in each worker after the fork, so workers share no connection or RNG."""
        application = self._create_server(self._counters)
        # Under the usual limit on open files, a thousand idle connections would shut all others out.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = min(hard, _OPEN_FILES) if hard > 0 else _OPEN_FILES
        with suppress(ValueError):  # the real ceiling on macOS is lower than the one that it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
        # The loop releases the GIL at each read and write, and waits this long to get it from a busy thread.
        sys.setswitchinterval(0.0005)
        # A full collection would otherwise walk all that was imported, in the middle of a request.
        gc.freeze()
        return application
