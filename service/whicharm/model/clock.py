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


def to_ms(moment: datetime) -> int:
    return (moment - _ZERO) // timedelta(milliseconds=1)


def in_words(seconds: float) -> str:
    units = (("day", 86_400), ("hour", 3600), ("minute", 60))
    unit, length = next(((name, size) for name, size in units if seconds >= 2 * size), ("second", 1))
    amount = f"{seconds / length:.2g}" if seconds < 10 * length else f"{seconds / length:.0f}"
    return f"{amount} {unit}{'' if amount == '1' else 's'}"
