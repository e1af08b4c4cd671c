"""OpenFeature's remote evaluation protocol. A flag is an experiment, and evaluating one is a /choose."""

import re

from flask import Blueprint, Response, request
from msgspec import UNSET

from whicharm.model import validation
from whicharm.model.decisions import ChooseRequest, Decision, as_text
from whicharm.problems import Problem, unknown_experiment
from whicharm.web import inputs
from whicharm.web.access import PublicCalls, calls_for
from whicharm.web.ofrep_messages import (
    Context,
    ErrorCode,
    EvaluationFailure,
    EvaluationRequest,
    bulk_evaluation,
    evaluation,
)
from whicharm.web.replies import as_problem, headers_of, reply
from whicharm.web.services import Services

_ERROR_CODES: dict[str, ErrorCode] = {
    "unknown_experiment": "FLAG_NOT_FOUND",
    "invalid_json": "PARSE_ERROR",
    "too_deep": "PARSE_ERROR",
    "targeting_key_missing": "TARGETING_KEY_MISSING",
    "invalid_field": "INVALID_CONTEXT",
}


def blueprint(services: Services) -> Blueprint:
    routes = Blueprint("ofrep", __name__, url_prefix="/ofrep/v1/evaluate")

    @routes.post("/flags/<text:key>")
    def evaluate(key: str) -> Response:
        calls = calls_for(services, _authorization())
        return reply(evaluation(_choose(calls, key, _context())))

    @routes.post("/flags")
    def evaluate_all() -> Response:
        # Not for public keys: it names every experiment.
        services.keys.authorise(_authorization(), "client")
        decisions = services.standing.decisions(_user_id(_context()))
        response = reply(bulk_evaluation(decisions))
        response.add_etag()
        # Werkzeug's own conditional replies are for GET alone.
        if request.if_none_match.contains_weak(response.get_etag()[0] or ""):
            return Response(status=304, headers={"ETag": response.headers["ETag"]})
        return response

    @routes.errorhandler(Exception)
    def refuse(error: Exception) -> Response:
        problem = as_problem(error)
        key = (request.view_args or {}).get("key", UNSET)
        failure = EvaluationFailure(_ERROR_CODES.get(problem.code, "GENERAL"), problem.detail, key)
        response = reply(failure, 400 if problem.status == 422 else problem.status)
        response.headers.update(headers_of(problem) | {"Content-Type": "application/json"})
        return response

    return routes


def _authorization() -> str:
    key = request.headers.get("X-API-Key")
    return f"Bearer {key}" if key else request.headers.get("Authorization", "")


def _context() -> Context:
    return validation.convert(inputs.body(), EvaluationRequest).context or Context()


def _user_id(context: Context) -> str | None:
    return as_text(context.targeting_key, "context.targetingKey") or None


def _choose(calls: Services | PublicCalls, name: str, context: Context) -> Decision:
    if not re.match(validation.NAME, name):
        raise unknown_experiment(name)
    if (user_id := _user_id(context)) is None:
        detail = "`context.targetingKey` is required: without a user, each evaluation would be a new trial."
        raise Problem(400, "targeting_key_missing", detail)
    # One context serves all of a caller's flags, so its segment may be meant for another.
    # A refusal changes nothing, and only the experiment's current definition can give one.
    refusals = []
    for segment in (context.segment, None) if isinstance(context.segment, str) else (None,):
        (answer,) = calls.choose([ChooseRequest(name, user_id, None, segment, context.eligible)])
        if isinstance(answer, Decision):
            return answer
        if answer.field != "segment":
            raise answer
        refusals.append(answer)
    raise refusals[0]
