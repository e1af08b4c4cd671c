"""Locks the data folder, so that only one `serve` uses it at a time."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from whicharm.problems import Problem

LOCK_NAME = "serve.lock"


class LockOwner(NamedTuple):
    pid: str
    url: str


def holder(data_dir: Path) -> LockOwner:
    """Returns the pid and URL in the lock file, each "" if absent. They are stale if `serve` was killed."""
    lock = data_dir / LOCK_NAME
    pid, _, url = (lock.read_text() if lock.exists() else "").partition(" ")
    return LockOwner(pid, url.strip())


def abandoned(data_dir: Path) -> bool:
    """Returns whether the last `serve` here was killed: a clean exit empties the lock file."""
    with suppress(OSError), (data_dir / LOCK_NAME).open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return bool(lock.read())
    return False


@contextmanager
def held(data_dir: Path) -> Iterator[Callable[[str], object]]:
    """Locks the data folder, and yields a function that records the service's URL in the lock file."""
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Only an empty folder of our own is made private and hidden from git.
    if not any(data_dir.iterdir()) and data_dir.stat().st_uid == os.geteuid():
        data_dir.chmod(0o700)
        (data_dir / ".gitignore").write_text("*\n")
    with (data_dir / LOCK_NAME).open("a+b", buffering=0) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            other = f"Another `whicharm serve` (process {holder(data_dir).pid})"
            detail = f"{other} is using the data folder {data_dir}. Stop it, or choose another --data-dir."
            raise Problem(409, "data_dir_in_use", detail) from None
        lock.truncate(0)
        lock.write(b"%d" % os.getpid())
        try:
            yield lambda url: lock.write(f" {url}\n".encode())
        finally:
            lock.truncate(0)
