"""The calls to /choose. When one fails, the caller's default variant is returned instead."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from .messages import DEFAULT_ID, MAX_VALUE_CHARACTERS, ChooseRequest, Decision
from .problems import NoAnswer, Problem
from .sending import given, log_failure, send_batch, twice_if_dropped, unsendable
from .transport import Json, Transport


def choose(transport: Transport, request: ChooseRequest, timeout_seconds: float) -> Decision:
    body = _body(request)
    send = partial(transport.call, "POST", "/choose", body, Decision)
    try:
        # Without an id, a retry could count a second trial.
        if "user_id" in body or "anonymous_id" in body:
            return twice_if_dropped(send, timeout_seconds)
        return send(timeout_seconds)
    except Problem as problem:
        if (decision := _default(request)) is None:
            raise
        log_failure(problem, "Serving the default %r of %r", decision.variant, decision.experiment)
        return decision


def choose_batch(
    transport: Transport, requests: Sequence[ChooseRequest], timeout_seconds: float
) -> list[Decision | Problem]:
    bodies = [_body(each) for each in requests]
    defaults = [_default(each) for each in requests]
    try:
        results = send_batch(transport, "/choose/batch", bodies, Decision, timeout_seconds)
    except Problem as problem:
        if not isinstance(problem, NoAnswer) and not any(defaults):
            raise
        results = _after_failure(transport, bodies, problem, timeout_seconds)
    causes: dict[str, list[Problem]] = {}
    for index, (result, default) in enumerate(zip(results, defaults, strict=True)):
        if isinstance(result, Problem) and default:
            results[index] = default
            causes.setdefault(result.code, []).append(result)
    for alike in causes.values():
        log_failure(alike[0], "Serving defaults for %d of %d requests", len(alike), len(requests))
    return results


def _after_failure(
    transport: Transport, bodies: list[Json], failure: Problem, timeout_seconds: float
) -> list[Decision | Problem]:
    """Returns a result for each request of a batch whose whole call failed.

    If the cause was requests that cannot be encoded as JSON, the other requests are sent again without them.
    """
    faults = [unsendable(body) for body in bodies] if failure.code == "invalid_json" else []
    if not any(faults):
        return [failure] * len(bodies)
    rest = [body for body, fault in zip(bodies, faults, strict=True) if fault is None]
    try:
        answers = iter(send_batch(transport, "/choose/batch", rest, Decision, timeout_seconds))
    except Problem as problem:
        return [fault or problem for fault in faults]
    return [fault or next(answers) for fault in faults]


def _body(request: ChooseRequest) -> Json:
    body = given({**request, "default": None, "default_payload": None})
    if body.get("defer") is False:
        del body["defer"]
    if isinstance(context := body.get("context"), Mapping):
        body["context"] = _readable(context)
    return body


def _readable(context: Mapping[str, object]) -> Json:
    """Returns a context without collections and values that JSON cannot carry, and with long texts cut."""
    scalars = {
        name: value[:MAX_VALUE_CHARACTERS] if isinstance(value, str) else value
        for name, value in context.items()
        if isinstance(value, str) or not isinstance(value, Collection)
    }
    if unsendable(scalars) is None:
        return scalars
    # A value such as NaN is left out, so the service takes it as missing, as pandas would.
    return {name: value for name, value in scalars.items() if unsendable({name: value}) is None}


def _default(request: ChooseRequest) -> Decision | None:
    if (variant := request.get("default")) is None:
        return None
    payload = request.get("default_payload")
    return Decision(DEFAULT_ID, request.get("experiment", ""), variant, payload, None, "default", False)
