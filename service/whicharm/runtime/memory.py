"""Finds how much memory this process and its children may use."""

import os
from contextlib import suppress
from pathlib import Path

# By the controllers' field in /proc/self/cgroup: where version 2, or version 1, keeps a group's limit.
_LIMIT_FILES = {
    "": ("sys/fs/cgroup", "memory.max"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


def limit_bytes(root: Path = Path("/")) -> int:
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
