"""When to try again a call that is safe to repeat."""

import time
from collections.abc import Callable
from random import SystemRandom

_FIRST_WAIT_SECONDS = 0.1
_SHORTEST_TRY_SECONDS = 0.05
# It has no state for a fork to copy, so workers that failed together do not come back together.
_JITTER = SystemRandom()


class Retries:
    def __init__(
        self,
        total_seconds: float,
        seconds: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
        random: Callable[[], float] = _JITTER.random,
    ) -> None:
        self._seconds = seconds
        self._sleep = sleep
        self._random = random
        self._deadline = seconds() + total_seconds
        self._longest_try_seconds = total_seconds / 3  # so that a silent connection leaves time for another
        self._wait_seconds = _FIRST_WAIT_SECONDS

    def timeout_seconds(self) -> float:
        return max(_SHORTEST_TRY_SECONDS, min(self._longest_try_seconds, self._deadline - self._seconds()))

    def wait(self, at_least_seconds: float) -> bool:
        """False, at once, if no time would be left for another try."""
        wait_seconds = at_least_seconds + self._wait_seconds * (1 + self._random()) / 2
        if self._seconds() + wait_seconds + _SHORTEST_TRY_SECONDS > self._deadline:
            return False
        self._wait_seconds *= 2
        self._sleep(wait_seconds)
        return True
