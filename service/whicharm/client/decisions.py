"""The calls to /choose and /reward, with their defaults and retries."""

import logging
import time
from collections.abc import Callable, Sequence
from random import SystemRandom
from typing import TypeVar

import msgspec

from whicharm.client.messages import DEFAULT_ID, ChooseRequest, Decision, Outcome, RewardRequest
from whicharm.client.transport import Json, NoAnswer, Transport, problem_from
from whicharm.problems import Problem

_FIRST_WAIT_SECONDS = 0.1
_SHORTEST_TRY_SECONDS = 0.05
# SystemRandom has no state for a fork to copy, so workers that failed together do not retry together.
_JITTER = SystemRandom()

T = TypeVar("T")

# The service holds a batch this large for up to a second while its history writer is behind.
_LARGE_ITEMS = 100
_HELD_SECONDS = 1.0

log = logging.getLogger("whicharm.client")

_NOT_A_TRIAL = Outcome("ignored", "That decision was the caller's default, so there is nothing to credit.")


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
        """Sleeps with backoff and returns True, or returns False at once if no time is left for a retry."""
        wait_seconds = at_least_seconds + self._wait_seconds * (1 + self._random()) / 2
        if self._seconds() + wait_seconds + _SHORTEST_TRY_SECONDS > self._deadline:
            return False
        self._wait_seconds *= 2
        self._sleep(wait_seconds)
        return True


class _Results(msgspec.Struct):
    results: list[Json]


def _send_batch(
    transport: Transport, path: str, bodies: list[Json], kind: type[T], timeout_seconds: float
) -> list[T | Problem]:
    if not bodies:
        return []
    timeout_seconds += _HELD_SECONDS if len(bodies) >= _LARGE_ITEMS else 0
    results = transport.call("POST", path, {"requests": bodies}, _Results, timeout_seconds).results
    return [problem_from(row["error"]) if "error" in row else msgspec.convert(row, kind) for row in results]


def choose(transport: Transport, request: ChooseRequest, timeout_seconds: float) -> Decision:
    try:
        return _ask(transport, _choice_body(request), timeout_seconds)
    except NoAnswer as problem:
        if (decision := _default(request)) is None:
            raise
        log.warning("Serving the default %r of %r: %s", decision.variant, decision.experiment, problem)
        return decision


def choose_batch(
    transport: Transport, requests: Sequence[ChooseRequest], timeout_seconds: float
) -> list[Decision | Problem]:
    bodies = [_choice_body(request) for request in requests]
    try:
        results = _send_batch(transport, "/choose/batch", bodies, Decision, timeout_seconds)
    except NoAnswer as problem:
        results = [problem] * len(requests)
    causes = []
    for index, (request, result) in enumerate(zip(requests, results, strict=True)):
        if isinstance(result, NoAnswer) and (decision := _default(request)):
            results[index] = decision
            causes.append(result)
    if causes:
        log.warning("Serving defaults for %d of %d requests: %s", len(causes), len(requests), causes[0])
    return results


def _ask(transport: Transport, body: Json, timeout_seconds: float) -> Decision:
    deadline = time.monotonic() + timeout_seconds
    try:
        return transport.call("POST", "/choose", body, Decision, timeout_seconds)
    except NoAnswer as problem:
        left_seconds = deadline - time.monotonic()
        # A stopping worker drops its connections. Without a user id, a retry could count a second trial.
        if problem.code != "connection_failed" or "user_id" not in body or left_seconds <= 0:
            raise
    return transport.call("POST", "/choose", body, Decision, left_seconds)


def _choice_body(request: ChooseRequest) -> Json:
    local = ("default", "default_payload")
    return {name: value for name, value in request.items() if value is not None and name not in local}


def _default(request: ChooseRequest) -> Decision | None:
    if (variant := request.get("default")) is None:
        return None
    payload = request.get("default_payload")
    return Decision(DEFAULT_ID, request["experiment"], variant, payload, None, "default", False)


def reward(transport: Transport, request: RewardRequest, retries: Retries) -> Outcome:
    if request.get("decision_id") == DEFAULT_ID:
        return _NOT_A_TRIAL
    body = _reward_body(request)
    while True:
        try:
            return transport.call("POST", "/reward", body, Outcome, retries.timeout_seconds())
        except NoAnswer as problem:
            if not retries.wait(problem.retry_after_seconds):
                raise


def reward_batch(
    transport: Transport, requests: Sequence[RewardRequest], retries: Retries
) -> list[Outcome | Problem]:
    results: list[Outcome | Problem] = [_NOT_A_TRIAL] * len(requests)
    waiting = [index for index, request in enumerate(requests) if request.get("decision_id") != DEFAULT_ID]
    while True:
        bodies = [_reward_body(requests[index]) for index in waiting]
        try:
            answers = _send_batch(transport, "/reward/batch", bodies, Outcome, retries.timeout_seconds())
            retry_after_seconds = 0.0
        except NoAnswer as problem:
            answers, retry_after_seconds = [problem] * len(waiting), problem.retry_after_seconds
        for index, answer in zip(waiting, answers, strict=True):
            results[index] = answer
        waiting = [index for index in waiting if isinstance(results[index], NoAnswer)]
        if not waiting or not retries.wait(retry_after_seconds):
            return results


def _reward_body(request: RewardRequest) -> Json:
    return {name: value for name, value in request.items() if value is not None}
