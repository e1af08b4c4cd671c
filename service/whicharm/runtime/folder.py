"""The data folder, which one `serve` holds at a time."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from whicharm.problems import Problem

LOCK_NAME = "serve.lock"


class Holder(NamedTuple):
    pid: str
    url: str


def holder(data_dir: Path) -> Holder:
    """What the `serve` on this folder has noted so far; either may be empty."""
    lock = data_dir / LOCK_NAME
    pid, _, url = (lock.read_text() if lock.exists() else "").partition(" ")
    return Holder(pid, url.strip())


def abandoned(data_dir: Path) -> bool:
    """Whether the last `serve` here was killed: an orderly one empties its lock file."""
    with suppress(OSError), (data_dir / LOCK_NAME).open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return bool(lock.read())
    return False


@contextmanager
def held(data_dir: Path) -> Iterator[Callable[[str], object]]:
    """Gives a function that notes the service's URL in the lock file, after the process id."""
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A folder that holds other things, or is another user's, is not ours to hide.
    if not any(data_dir.iterdir()) and data_dir.stat().st_uid == os.geteuid():
        data_dir.chmod(0o700)
        (data_dir / ".gitignore").write_text("*\n")
    with (data_dir / LOCK_NAME).open("a+b", buffering=0) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Problem(
                409,
                "data_dir_in_use",
                f"Another `whicharm serve` (process {holder(data_dir).pid}) is using"
                f" the data folder {data_dir}. Stop it, or choose another --data-dir.",
            ) from None
        lock.truncate(0)
        lock.write(b"%d" % os.getpid())
        try:
            yield lambda url: lock.write(f" {url}\n".encode())
        finally:
            lock.truncate(0)
