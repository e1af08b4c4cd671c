"""Holds large batches back while a working writer is behind, since they can outrun any database."""

import time
from collections.abc import Callable

from whicharm.sync.shards import Shards

LOOK_SECONDS = 0.05
# About half a second of the writer's work.
_BEHIND_BYTES = 2_000_000
_LONGEST_SECONDS = 1.0
# A writer that has stored nothing for this long is down, and decisions must go on without it.
_STALLED_SECONDS = 3.0


class Backpressure:
    def __init__(self, shards: Shards, seconds: Callable[[], float] = time.monotonic) -> None:
        self._seconds = seconds
        self._shards = shards
        self._looked_at = self._progressed_at = 0.0
        self._backlog_bytes = 0

    def holds_back(self, arrived_at: float) -> bool:
        now = self._seconds()
        if now - self._looked_at >= LOOK_SECONDS:
            before, self._looked_at = self._backlog_bytes, now
            self._backlog_bytes = self._shards.backlog_bytes()
            if self._backlog_bytes < max(before, _BEHIND_BYTES):
                self._progressed_at = now
        is_behind = self._backlog_bytes >= _BEHIND_BYTES and now - self._progressed_at < _STALLED_SECONDS
        return is_behind and now - arrived_at < _LONGEST_SECONDS
