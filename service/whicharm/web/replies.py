"""Flask's replies: JSON, and every failure as an RFC 9457 problem."""

import logging
from typing import Any

from flask import Flask, Response
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from whicharm.history.database import OUTAGES, cause
from whicharm.live.store import Unavailable
from whicharm.problems import Problem, internal_error, unavailable
from whicharm.web.messages import Reply, encode, refusal

log = logging.getLogger(__name__)


def reply(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, mimetype="application/json")


def response(plain: Reply) -> Response:
    return Response(plain.body, plain.status, plain.headers)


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
    return internal_error()


def handle_errors(app: Flask) -> None:
    @app.errorhandler(Exception)
    def handle(error: Exception) -> Response:
        refused = response(refusal(as_problem(error)))
        if isinstance(error, MethodNotAllowed):
            refused.headers["Allow"] = ", ".join(error.valid_methods or ())
        return refused
