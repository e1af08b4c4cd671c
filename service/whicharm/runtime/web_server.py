"""gunicorn, on a socket that the supervisor has bound."""

from collections.abc import Callable

from flask import Flask
from gunicorn.app.base import BaseApplication
from gunicorn.workers.gthread import ThreadWorker

from whicharm.runtime import logs


class _Worker(ThreadWorker):  # type: ignore[misc]
    """Gives up the port as it starts to stop. gunicorn holds it, unanswered, until the last request ends."""

    def set_accept_enabled(self, enabled: bool) -> None:
        super().set_accept_enabled(enabled)
        if not self.alive and not enabled:
            while self.sockets:
                self.sockets.pop().close()


class WebServer(BaseApplication):  # type: ignore[misc]
    def __init__(
        self, create_app: Callable[[], Flask], listener: int, workers: int, grace_seconds: int
    ) -> None:
        self._create_app = create_app
        self._options = {
            "bind": f"fd://{listener}",
            "workers": workers,
            "worker_class": _Worker,
            # Enough that a few slow exports leave room for decisions.
            "threads": 8,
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

    def load(self) -> Flask:
        """Runs in each worker after the fork, so that none shares a connection or a random stream."""
        return self._create_app()
