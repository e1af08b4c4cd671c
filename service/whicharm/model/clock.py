"""Time, as whole milliseconds since 1970 in UTC: exact in Lua, JSON and both databases."""

import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

Clock = Callable[[], int]

_ZERO = datetime(1970, 1, 1, tzinfo=UTC)


def wall_clock() -> int:
    return time.time_ns() // 1_000_000


def to_datetime(time_ms: int) -> datetime:
    return _ZERO + timedelta(milliseconds=time_ms)
