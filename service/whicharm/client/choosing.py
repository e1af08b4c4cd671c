"""Decisions, or the caller's defaults when the service cannot give them."""

import logging
import time
from collections.abc import Sequence

from whicharm.client import batches
from whicharm.client.messages import DEFAULT_ID, ChooseRequest, Decision
from whicharm.client.transport import Json, NoAnswer, Transport
from whicharm.problems import Problem

log = logging.getLogger("whicharm.client")


def choose(transport: Transport, request: ChooseRequest, timeout_seconds: float) -> Decision:
    try:
        return _ask(transport, _body(request), timeout_seconds)
    except NoAnswer as problem:
        if (decision := _default(request)) is None:
            raise
        log.warning("Serving the default %r of %r: %s", decision.variant, decision.experiment, problem)
        return decision


def choose_batch(
    transport: Transport, requests: Sequence[ChooseRequest], timeout_seconds: float
) -> list[Decision | Problem]:
    bodies = [_body(request) for request in requests]
    try:
        results = batches.send(transport, "/choose/batch", bodies, Decision, timeout_seconds)
    except NoAnswer as problem:
        results = [problem] * len(requests)
    causes = []
    for place, (request, result) in enumerate(zip(requests, results, strict=True)):
        if isinstance(result, NoAnswer) and (decision := _default(request)):
            results[place] = decision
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
        # A stopping worker drops its connections. A user's second try is sticky; a stranger's is a new trial.
        if problem.code != "connection_failed" or "user_id" not in body or left_seconds <= 0:
            raise
    return transport.call("POST", "/choose", body, Decision, left_seconds)


def _body(request: ChooseRequest) -> Json:
    own = ("default", "default_payload")
    return {name: value for name, value in request.items() if value is not None and name not in own}


def _default(request: ChooseRequest) -> Decision | None:
    if (variant := request.get("default")) is None:
        return None
    payload = request.get("default_payload")
    return Decision(DEFAULT_ID, request["experiment"], variant, payload, None, "default", False)
