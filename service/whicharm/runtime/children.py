"""The writer and web server processes. Each is a fresh interpreter that reads its Role from stdin."""

import logging
import os
import pickle
import signal
import sys
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial

from whicharm.model.ids import Installation
from whicharm.runtime import logs, wiring
from whicharm.runtime.settings import Settings
from whicharm.runtime.supervisor import Child
from whicharm.web.auth import Keys

_REQUEST_GRACE_SECONDS = 10
_WRITER_GRACE_SECONDS = 60
# gunicorn and Flask would obey these, though they were set for some other program.
_FOREIGN_VARIABLES = ("FLASK_", "GUNICORN_", "LISTEN_", "WEB_CONCURRENCY")
# The workers already use all cores. A pool of BLAS threads in each would only compete for them.
_ONE_THREAD = dict.fromkeys(
    ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
# Otherwise glibc keeps, for each thread, the memory that a large definition once took.
_RETURN_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(4 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(8 * 2**20),
    "MALLOC_ARENA_MAX": "2",
}


@dataclass(frozen=True)
class Role(ABC):
    settings: Settings
    redis_url: str = field(repr=False)
    installation: Installation

    @abstractmethod
    def run(self) -> None:
        """Runs in the child process until SIGTERM."""

    def _child(self, name: str, stop_seconds: float, *descriptors: int) -> Child:
        # -P keeps the working folder off sys.path. The name labels the process in `ps` and in its log.
        command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()", name]
        inherited = {key: os.environ[key] for key in os.environ if not key.startswith(_FOREIGN_VARIABLES)}
        environment = _RETURN_MEMORY | inherited | _ONE_THREAD
        return Child(name, command, stop_seconds, pickle.dumps(self), environment, descriptors=descriptors)


@dataclass(frozen=True)
class WriterRole(Role):
    def child(self) -> Child:
        return self._child("history writer", _WRITER_GRACE_SECONDS)

    def run(self) -> None:
        stop = threading.Event()
        # Set from another thread: the handler may interrupt this one while it holds the event's lock.
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=stop.set).start())
        wiring.run_writer(self.settings, self.redis_url, self.installation, stop)


@dataclass(frozen=True)
class WebRole(Role):
    keys: Keys
    listener: int
    workers: int

    def child(self) -> Child:
        return self._child("web server", _REQUEST_GRACE_SECONDS + 5, self.listener)

    def run(self) -> None:
        # gunicorn reads the environment as it is imported, so only the child imports it.
        from whicharm.runtime.web_server import WebServer

        create = partial(wiring.create_server, self.settings, self.redis_url, self.installation, self.keys)
        WebServer(create, self.listener, self.workers, _REQUEST_GRACE_SECONDS).run()


def _end_with_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    logs.configure()
    role: Role = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    try:
        role.run()
    except Exception:
        logging.getLogger(__name__).exception("The %s failed", sys.argv[1])
        sys.exit(1)
