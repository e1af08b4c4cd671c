"""Limits how many trials an IP address may start in an experiment each minute. Each worker counts alone."""

import secrets
from array import array

from whicharm.model.clock import Clock

_MINUTE_MS = 60_000
# Addresses are hashed to counters, so no address is stored and memory use is fixed.
_COUNTERS = 2**20


class RateLimit:
    def __init__(self, trials_a_minute: int, clock: Clock) -> None:
        self._trials_a_minute = trials_a_minute  # 0 means no limit
        self._clock = clock
        self._minute: int | None = None
        self._salt = b""
        self._counts = array("i")

    def take(self, address: bytes, experiment_id: int) -> bool:
        """Counts a trial and returns True, unless the address has reached its limit."""
        if not self._trials_a_minute:
            return True
        if (minute := self._clock() // _MINUTE_MS) != self._minute:
            # A new salt, so that nobody shares a counter with a busy address for long.
            self._minute, self._salt = minute, secrets.token_bytes(8)
            self._counts = array("i", [0]) * _COUNTERS
        counter = self._counter(address, experiment_id)
        if allowed := self._counts[counter] < self._trials_a_minute:
            self._counts[counter] += 1
        return allowed

    def give_back(self, address: bytes, experiment_id: int) -> None:
        """Undoes `take`, for a visit that started no trial after all."""
        if self._trials_a_minute and self._counts[counter := self._counter(address, experiment_id)]:
            self._counts[counter] -= 1

    def _counter(self, address: bytes, experiment_id: int) -> int:
        return hash((self._salt + address, experiment_id)) % _COUNTERS
