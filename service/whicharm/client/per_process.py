"""State that a forked child must not share with its parent, such as locks, threads and queued rewards."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """A copy starts afresh too, so that a client can be pickled for a pool of processes."""
        return type(self), (self._make,)

    def get(self) -> T:
        pid = os.getpid()
        return self._values[pid] if pid in self._values else self._values.setdefault(pid, self._make())

    def pop(self) -> T | None:
        """Returns this process's value, if it has one. The next `get` makes another."""
        return self._values.pop(os.getpid(), None)
