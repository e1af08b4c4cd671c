"""The Redis that `serve` runs for itself. It syncs every write, and listens only on a Unix socket."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from redis import Redis, RedisError

from whicharm.problems import Problem
from whicharm.runtime.supervisor import Child, Supervisor

FOLDER_NAME = "redis"
_SOCKET_NAME = "redis.sock"
_SOCKET_PATH_BYTES = 100
_STOP_SECONDS = 60
_OTHERS_BYTES, _LEAST_BYTES = 512 * 2**20, 64 * 2**20
_CONFIGURATION = {
    "port": "0",
    # Relative, so that the folder's depth does not matter to the server.
    "unixsocket": _SOCKET_NAME,
    "unixsocketperm": "600",
    "appendonly": "yes",
    "appendfsync": "always",
    # A snapshot at the head of the log would hold deleted stream entries, with their user ids.
    "aof-use-rdb-preamble": "no",
    "save": "",
    "maxmemory-policy": "noeviction",
    # Reward marks expire as one large key, which must not block the server.
    "lazyfree-lazy-expire": "yes",
    "loglevel": "warning",
    "logfile": "redis.log",
}

# The mount and file of the memory limit in cgroup v2 and v1, keyed by /proc/self/cgroup's controllers field.
_LIMIT_FILES = {
    "": ("sys/fs/cgroup", "memory.max"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


def program() -> str:
    if path := shutil.which("valkey-server") or shutil.which("redis-server"):
        return os.path.abspath(path)
    install = "brew install redis" if sys.platform == "darwin" else "sudo apt-get install redis-server"
    detail = f"Neither valkey-server nor redis-server is on PATH. Run `{install}`, or set WHICHARM_REDIS_URL."
    raise Problem(500, "no_redis", detail)


def max_bytes(memory_bytes: int) -> int:
    """Returns Redis's `maxmemory`, so that it refuses writes before the kernel would kill it.

    It is half of what other processes leave of `memory_bytes`, as rewriting Redis's log can double its use.
    """
    return max((memory_bytes - _OTHERS_BYTES) // 2, _LEAST_BYTES)


@contextmanager
def address(folder: Path) -> Iterator[str]:
    """Yields the Redis socket's URL, through a short symlink if its path is too long for a socket."""
    socket = folder / _SOCKET_NAME
    if len(bytes(socket)) <= _SOCKET_PATH_BYTES:
        yield f"unix://{quote(str(socket))}"
        return
    # Not under TMPDIR, whose path can be too long as well.
    with TemporaryDirectory(prefix="whicharm-", dir="/tmp") as short:
        link = Path(short, _SOCKET_NAME)
        link.symlink_to(socket)
        yield f"unix://{link}"


def start(supervisor: Supervisor, folder: Path, url: str) -> None:
    """Starts Redis, stopping any old one at `url`, and waits for it. The caller holds the folder's lock."""
    folder.mkdir(mode=0o700, exist_ok=True)
    # A `serve` that was killed leaves its Redis running, and two on one log would corrupt it.
    with Redis.from_url(url, socket_timeout=_STOP_SECONDS) as left_behind, suppress(RedisError):
        left_behind.shutdown()
    configuration = _CONFIGURATION | {"maxmemory": str(max_bytes(memory_limit_bytes()))}
    options = [word for name, value in configuration.items() for word in (f"--{name}", value)]
    name = f"private Redis (its log is {folder / _CONFIGURATION['logfile']})"
    # Redis 7.2 and later exit if the environment names a locale that is not installed.
    environment = os.environ | {"LC_ALL": "C"}
    child = Child(name, [program(), *options], _STOP_SECONDS, environment=environment, folder=folder)
    supervisor.start(child)
    supervisor.watch(until=lambda: answers(url))


def answers(url: str) -> bool:
    """Returns whether Redis answers a PING, which it does not while loading its append-only file."""
    with Redis.from_url(url, socket_timeout=1) as client, suppress(RedisError):
        return bool(client.ping())
    return False


def memory_limit_bytes(root: Path = Path("/")) -> int:
    """Returns the machine's memory, or less if a container or systemd has limited it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in _LIMIT_FILES:
            mount, name = _LIMIT_FILES[controllers]
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                with suppress(OSError, ValueError):  # a container sees only its own group; "max" is no limit
                    limits.append(int((root / mount / each / name).read_text()))
    return min(limits)
