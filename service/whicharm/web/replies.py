"""JSON replies, and every failure as an RFC 9457 problem."""

import logging
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

import msgspec
from flask import Flask, Response
from msgspec import Struct
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from whicharm.history.database import OUTAGES, cause
from whicharm.live.store import Unavailable
from whicharm.problems import Problem, unavailable

log = logging.getLogger(__name__)

# A decision shared through a cache by many visitors would ruin the counts.
STANDING_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class ProblemBody(Struct, omit_defaults=True):
    type: str
    title: str
    status: int
    code: str
    detail: str
    field: str | None = None


class Failure(Struct):
    error: ProblemBody


def describe(problem: Problem) -> ProblemBody:
    title = HTTPStatus(problem.status).phrase
    return ProblemBody("about:blank", title, problem.status, problem.code, problem.detail, problem.field)


def reply(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, mimetype="application/json")


def results(answers: Iterable[object]) -> dict[str, list[object]]:
    return {"results": [Failure(describe(each)) if isinstance(each, Problem) else each for each in answers]}


def headers_of(problem: Problem) -> dict[str, str]:
    extra = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(problem.status, {})
    return {"Content-Type": "application/problem+json"} | extra


def refuse(problem: Problem) -> Response:
    return Response(msgspec.json.encode(describe(problem)), problem.status, headers_of(problem))


def as_problem(error: Exception) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, HTTPException):
        return Problem(
            error.code or 500, error.name.lower().replace(" ", "_"), error.description or error.name
        )
    if isinstance(error, Unavailable):
        return unavailable(f"Redis is not available: {error}. Try again shortly.")
    if isinstance(error, OUTAGES):
        log.warning("The database is not available: %s", cause(error))
        return unavailable("The database is not available. Try again shortly.")
    log.error("A request failed", exc_info=error)
    return Problem(500, "internal_error", "The service failed; its log has the cause.")


def handle_errors(app: Flask) -> None:
    @app.errorhandler(Exception)
    def handle(error: Exception) -> Response:
        response = refuse(as_problem(error))
        if isinstance(error, MethodNotAllowed):
            response.headers["Allow"] = ", ".join(error.valid_methods or ())
        return response
