"""Rewards, sent again until the service answers: it counts each one once."""

from collections.abc import Sequence

from whicharm.client import batches
from whicharm.client.messages import DEFAULT_ID, Outcome, RewardRequest
from whicharm.client.retries import Retries
from whicharm.client.transport import Json, NoAnswer, Transport
from whicharm.problems import Problem

_NOT_A_TRIAL = Outcome("ignored", "That decision was the caller's default, so there is nothing to credit.")


def reward(transport: Transport, request: RewardRequest, retries: Retries) -> Outcome:
    if request.get("decision_id") == DEFAULT_ID:
        return _NOT_A_TRIAL
    while True:
        try:
            return transport.call("POST", "/reward", _body(request), Outcome, retries.timeout_seconds())
        except NoAnswer as problem:
            if not retries.wait(problem.retry_after_seconds):
                raise


def reward_batch(
    transport: Transport, requests: Sequence[RewardRequest], retries: Retries
) -> list[Outcome | Problem]:
    results: list[Outcome | Problem] = [_NOT_A_TRIAL] * len(requests)
    waiting = [place for place, request in enumerate(requests) if request.get("decision_id") != DEFAULT_ID]
    while True:
        bodies = [_body(requests[place]) for place in waiting]
        try:
            answers = batches.send(transport, "/reward/batch", bodies, Outcome, retries.timeout_seconds())
            retry_after_seconds = 0.0
        except NoAnswer as problem:
            answers, retry_after_seconds = [problem] * len(waiting), problem.retry_after_seconds
        for place, answer in zip(waiting, answers, strict=True):
            results[place] = answer
        waiting = [place for place in waiting if isinstance(results[place], NoAnswer)]
        if not waiting or not retries.wait(retry_after_seconds):
            return results


def _body(request: RewardRequest) -> Json:
    return {name: value for name, value in request.items() if value is not None}
