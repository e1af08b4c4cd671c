"""Runs a node (one `serve`): binds the port, then starts any private Redis, the writer and the web server.

The writer and the web server are each a fresh interpreter, which runs a function pickled on its stdin.
"""

import logging
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException

from whicharm.model.ids import Installation
from whicharm.runtime import folder, keyfile, listening, logs, private_redis, wiring
from whicharm.runtime.settings import Settings
from whicharm.runtime.supervisor import Child, Supervisor
from whicharm.web.auth import Keys
from whicharm.web.server.connection import Connections

# The workers of a `serve` that was killed hold its port while they finish their requests.
_ORPHAN_SECONDS = 20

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
        # The port closes before the children stop, so that a late caller is refused and not left waiting.
        stack.callback(listening.release, listener)

        if settings.redis_url is None:
            private_redis.start(supervisor, redis_folder, redis_url)
        installation = wiring.prepare(settings, redis_url)
        supervisor.start(writer(settings, redis_url, installation))
        supervisor.start(web_server(settings, redis_url, installation, keys, listener.fileno(), workers))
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


def writer(settings: Settings, redis_url: str, installation: Installation) -> Child:
    work = partial(_run_writer, settings, redis_url, installation)
    return _child("history writer", work, _WRITER_GRACE_SECONDS)


def web_server(
    settings: Settings, redis_url: str, installation: Installation, keys: Keys, listener: int, workers: int
) -> Child:
    create = partial(wiring.create_server, settings, redis_url, installation, keys)
    work = partial(_run_web_server, create, listener, workers)
    return _child("web server", work, _REQUEST_GRACE_SECONDS + 5, listener)


def _child(name: str, work: Callable[[], None], stop_seconds: float, *descriptors: int) -> Child:
    code = f"from whicharm.runtime.loading import load; load('{__name__}:run_child')()"
    # -P keeps the working folder off sys.path. The name labels the process in `ps` and in its log.
    command = [sys.executable, "-P", "-c", code, name]
    inherited = {key: os.environ[key] for key in os.environ if not key.startswith(_FOREIGN_VARIABLES)}
    environment = _RETURN_MEMORY | inherited | _ONE_THREAD
    return Child(name, command, stop_seconds, pickle.dumps(work), environment, descriptors=descriptors)


def _run_writer(settings: Settings, redis_url: str, installation: Installation) -> None:
    stop = threading.Event()
    # Set from another thread: the signal handler may interrupt this thread while it holds the event's lock.
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=stop.set).start())
    wiring.run_writer(settings, redis_url, installation, stop)


def _run_web_server(create: Callable[..., Connections], listener: int, workers: int) -> None:
    # gunicorn reads the environment as it is imported, so only the child imports it.
    from whicharm.runtime.web_server import WebServer

    WebServer(create, listener, workers, _REQUEST_GRACE_SECONDS).run()


def _end_with_supervisor() -> None:
    """Waits until stdin closes, which means that the supervisor has died, and then stops this process."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def run_child() -> None:
    """Runs the function that is pickled on stdin. This is where a child process starts."""
    logs.configure()
    work = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    try:
        work()
    except Exception:
        logging.getLogger(__name__).exception("The %s failed", sys.argv[1])
        sys.exit(1)
