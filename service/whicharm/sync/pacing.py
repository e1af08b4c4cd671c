"""Holds large batches back while a working writer is behind, since they can outrun any database."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from whicharm.sync.shards import Shards

_LARGE_ITEMS = 100
# About half a second of the writer's work.
_BEHIND_BYTES = 2_000_000
_LOOK_SECONDS = 0.05
_LONGEST_SECONDS = 1.0
# A writer that has stored nothing for this long is down, and decisions must go on without it.
_STALLED_SECONDS = 3.0


class Pacer:
    def __init__(
        self,
        shards: Shards,
        seconds: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
    ) -> None:
        self._seconds = seconds
        self._sleep = sleep
        self._shards = shards
        self._looked_at = self._progressed_at = 0.0
        self._backlog_bytes = 0

    async def admit(self, items: int) -> None:
        deadline = self._seconds() + _LONGEST_SECONDS
        while items >= _LARGE_ITEMS and self._is_behind() and self._seconds() < deadline:
            await self._sleep(_LOOK_SECONDS)

    def _is_behind(self) -> bool:
        now = self._seconds()
        if now - self._looked_at >= _LOOK_SECONDS:
            before, self._looked_at, self._backlog_bytes = (
                self._backlog_bytes,
                now,
                self._shards.backlog_bytes(),
            )
            if self._backlog_bytes < max(before, _BEHIND_BYTES):
                self._progressed_at = now
        return self._backlog_bytes >= _BEHIND_BYTES and now - self._progressed_at < _STALLED_SECONDS
