"""The calls to /reward, and their retries."""

import time
from collections.abc import Callable, Sequence
from random import SystemRandom

from .messages import DEFAULT_ID, NOT_A_TRIAL, Outcome, RewardRequest
from .problems import NoAnswer, Problem
from .sending import given, send_batch
from .transport import Transport

_FIRST_WAIT_SECONDS = 0.1
_SHORTEST_TRY_SECONDS = 0.05
# SystemRandom has no state for a fork to copy, so workers that failed together do not retry together.
_JITTER = SystemRandom()


class Retries:
    """The time budget of one call and its retries, with exponential backoff and jitter."""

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
        """Sleeps with backoff and returns True, or returns False at once if no time is left for a retry."""
        wait_seconds = at_least_seconds + self._wait_seconds * (1 + self._random()) / 2
        if self._seconds() + wait_seconds + _SHORTEST_TRY_SECONDS > self._deadline:
            return False
        self._wait_seconds *= 2
        self._sleep(wait_seconds)
        return True


def reward(transport: Transport, request: RewardRequest, retries: Retries) -> Outcome:
    if request.get("decision_id") == DEFAULT_ID:
        return NOT_A_TRIAL
    body = given(request)
    while True:
        try:
            return transport.call("POST", "/reward", body, Outcome, retries.timeout_seconds())
        except NoAnswer as problem:
            if not retries.wait(problem.retry_after_seconds):
                raise


def reward_batch(
    transport: Transport, requests: Sequence[RewardRequest], retries: Retries
) -> list[Outcome | Problem]:
    results: list[Outcome | Problem] = [NOT_A_TRIAL] * len(requests)
    waiting = [index for index, request in enumerate(requests) if request.get("decision_id") != DEFAULT_ID]
    while True:
        bodies = [given(requests[index]) for index in waiting]
        try:
            answers = send_batch(transport, "/reward/batch", bodies, Outcome, retries.timeout_seconds())
            retry_after_seconds = 0.0
        except NoAnswer as problem:
            answers, retry_after_seconds = [problem] * len(waiting), problem.retry_after_seconds
        for index, answer in zip(waiting, answers, strict=True):
            results[index] = answer
        waiting = [index for index in waiting if isinstance(results[index], NoAnswer)]
        if not waiting or not retries.wait(retry_after_seconds):
            return results
