"""Helpers for the client's calls: building bodies, sending batches, retrying and logging failures."""

import logging
import time
from collections.abc import Callable, Mapping
from random import SystemRandom
from typing import TypeVar

import msgspec

from .problems import NoAnswer, NotAsked, Problem
from .transport import Json, Transport, encode, problem_from

T = TypeVar("T")

# The service holds a batch this large for up to a second while its history writer is behind.
_LARGE_ITEMS = 100
_HELD_SECONDS = 1.0
SMALL_BATCH = _LARGE_ITEMS - 1

log = logging.getLogger("whicharm.client")

_FIRST_WAIT_SECONDS = 0.1
_SHORTEST_TRY_SECONDS = 0.05
# SystemRandom has no state for a fork to copy, so workers that failed together do not retry together.
_JITTER = SystemRandom()


class _BatchReply(msgspec.Struct):
    results: list[Json]


def given(fields: Mapping[str, object]) -> Json:
    """Returns the fields that are not None, since an older service refuses fields that it does not know."""
    return {name: value for name, value in fields.items() if value is not None}


def log_failure(problem: Problem, consequence: str, *values: object) -> None:
    """Logs `consequence % values` and the problem: as a warning for NoAnswer, and otherwise as an error."""
    if isinstance(problem, NotAsked):  # The breaker has said so once.
        return
    level = logging.WARNING if isinstance(problem, NoAnswer) else logging.ERROR
    log.log(level, consequence + ": %s", *values, problem)


def twice_if_dropped(send: Callable[[float], T], timeout_seconds: float) -> T:
    """Calls `send(timeout)`, and retries once in the time that is left if the connection broke.

    A server process that dies drops its connections, and another process can answer at once.
    """
    deadline = time.monotonic() + timeout_seconds
    try:
        return send(timeout_seconds)
    except NoAnswer as problem:
        left_seconds = deadline - time.monotonic()
        if problem.code != "connection_failed" or left_seconds <= 0:
            raise
    return send(left_seconds)


def unsendable(body: Json) -> Problem | None:
    """Returns the Problem that encoding `body` as JSON raises, or None if it can be encoded."""
    try:
        encode(body)
    except Problem as problem:
        return problem
    return None


def send_batch(
    transport: Transport, path: str, bodies: list[Json], kind: type[T], timeout_seconds: float
) -> list[T | Problem]:
    if not bodies:
        return []
    timeout_seconds += _HELD_SECONDS if len(bodies) >= _LARGE_ITEMS else 0
    rows = transport.call("POST", path, {"requests": bodies}, _BatchReply, timeout_seconds).results
    if len(rows) != len(bodies):
        raise transport.not_whicharm(200)
    try:
        return [problem_from(row["error"]) if "error" in row else msgspec.convert(row, kind) for row in rows]
    except msgspec.ValidationError:
        raise transport.not_whicharm(200) from None


def each_result(send: Callable[[list[Json]], list[T | Problem]], bodies: list[Json]) -> list[T | Problem]:
    """Sends separate calls as a batch, and never raises.

    If the batch's body is refused, its halves are sent apart, so that one bad value costs the others nothing.
    """
    try:
        return send(bodies)
    except Problem as problem:
        if len(bodies) == 1 or problem.status not in (400, 413, 422):
            return [problem] * len(bodies)
    half = len(bodies) // 2
    return each_result(send, bodies[:half]) + each_result(send, bodies[half:])


def jittered(seconds: float, random: Callable[[], float] = _JITTER.random) -> float:
    return seconds * (1 + random()) / 2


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
        """Sleeps `at_least_seconds` plus backoff and returns True, or returns False if time would run out."""
        wait_seconds = at_least_seconds + jittered(self._wait_seconds, self._random)
        if self._seconds() + wait_seconds + _SHORTEST_TRY_SECONDS > self._deadline:
            return False
        self._wait_seconds *= 2
        self._sleep(wait_seconds)
        return True
