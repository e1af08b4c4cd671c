"""The calls to /expose and /identify. A visitor is waiting, so they time out early and never raise."""

from collections.abc import Sequence
from functools import partial

from .messages import DEFAULT_ID, NOT_A_TRIAL, Outcome
from .problems import Problem
from .sending import log_failure, send_batch, twice_if_dropped
from .transport import Json, Transport


def expose(transport: Transport, decision_id: str, timeout_seconds: float) -> Outcome:
    if decision_id == DEFAULT_ID:
        return NOT_A_TRIAL
    return post(transport, "/expose", {"decision_id": decision_id}, timeout_seconds)


def expose_batch(transport: Transport, decision_ids: Sequence[str], timeout_seconds: float) -> list[Outcome]:
    bodies = [{"decision_id": each} for each in decision_ids if each != DEFAULT_ID]
    try:
        send = partial(send_batch, transport, "/expose/batch", bodies, Outcome)
        results = twice_if_dropped(send, timeout_seconds)
    except Problem as problem:
        results = [problem] * len(bodies)
    if problems := [each for each in results if isinstance(each, Problem)]:
        log_failure(problems[0], "/expose failed for %d of %d decisions", len(problems), len(results))
    outcomes = (_failed(each) if isinstance(each, Problem) else each for each in results)
    return [NOT_A_TRIAL if each == DEFAULT_ID else next(outcomes) for each in decision_ids]


def post(transport: Transport, path: str, body: Json, timeout_seconds: float) -> Outcome:
    """Makes one call and returns its outcome. A failure is logged, and returned as the status `failed`."""
    try:
        return twice_if_dropped(partial(transport.call, "POST", path, body, Outcome), timeout_seconds)
    except Problem as problem:
        log_failure(problem, "%s failed", path)
        return _failed(problem)


def _failed(problem: Problem) -> Outcome:
    return Outcome("failed", problem.detail)
