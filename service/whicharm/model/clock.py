"""Time, as whole milliseconds since 1970 in UTC: exact in Lua, JSON and both databases."""

import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

Clock = Callable[[], int]

_ZERO = datetime(1970, 1, 1, tzinfo=UTC)
_JUMP_MS, _LASTING_MS = 5000, 60_000
# A clock that cannot be set, and that counts through sleep: BOOTTIME on Linux, MONOTONIC on macOS.
_UPTIME: int = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def _system_ms() -> int:
    return time.time_ns() // 1_000_000


def _uptime_ms() -> int:
    return time.clock_gettime_ns(_UPTIME) // 1_000_000


class SteadyClock:
    """The system time in milliseconds, except that a sudden jump ahead is ignored for a minute.

    A clock that is briefly wrong would otherwise close windows and end experiments, which cannot be undone.
    """

    def __init__(self, system: Clock = _system_ms, uptime: Clock = _uptime_ms) -> None:
        self._system, self._uptime = system, uptime
        self._agreed = uptime(), system()  # the last readings that showed no jump

    def __call__(self) -> int:
        # The uptime comes first, so that a pause between the readings cannot set this clock back.
        uptime_then, system_then = self._agreed
        uptime_now = self._uptime()
        system_now = self._system()
        passed_ms = uptime_now - uptime_then
        if abs(system_now - system_then - passed_ms) > _JUMP_MS and passed_ms < _LASTING_MS:
            # A jump back is followed but not recorded, so that its correction is not taken for a jump ahead.
            return min(system_now, system_then + passed_ms)
        self._agreed = uptime_now, system_now
        return system_now


wall_clock: Clock = SteadyClock()


def to_datetime(time_ms: int) -> datetime:
    return _ZERO + timedelta(milliseconds=time_ms)


def to_ms(moment: datetime) -> int:
    return (moment - _ZERO) // timedelta(milliseconds=1)


def in_minutes(time_ms: int) -> str:
    """Formats a time to the minute, such as `2026-03-01 14:05 UTC`."""
    return f"{to_datetime(time_ms):%Y-%m-%d %H:%M} UTC"


def in_words(seconds: float) -> str:
    """Formats a duration in a rounded unit, such as `3.5 hours` or `12 days`."""
    units = (("day", 86_400), ("hour", 3600), ("minute", 60))
    unit, length = next(((name, size) for name, size in units if seconds >= 2 * size), ("second", 1))
    amount = f"{seconds / length:.2g}" if seconds < 10 * length else f"{seconds / length:.0f}"
    return f"{amount} {unit}{'' if amount == '1' else 's'}"
