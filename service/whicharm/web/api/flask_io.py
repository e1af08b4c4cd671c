"""Helpers for Flask routes: size-limited reading of requests, JSON replies, and errors as RFC 9457 JSON."""

import logging
from codecs import BOM_UTF8
from contextlib import suppress
from typing import Any, TypeVar

from flask import Response, request
from werkzeug.exceptions import HTTPException, MethodNotAllowed, RequestEntityTooLarge

from whicharm.history.database import OUTAGES, cause
from whicharm.live.store import Unavailable
from whicharm.model import payloads, validation
from whicharm.problems import Problem, internal_error, invalid, unavailable
from whicharm.web.messages import MAX_ADMIN_BODY_BYTES, MAX_BODY_BYTES, Reply, encode, refusal, too_large

T = TypeVar("T")

log = logging.getLogger(__name__)


def read_json() -> Any:
    """Parses the body as JSON, whatever the Content-Type says."""
    return validation.parse(read_body(MAX_BODY_BYTES).removeprefix(BOM_UTF8))


def read_definition() -> Any:
    return payloads.parse_definition(read_body(MAX_ADMIN_BODY_BYTES).removeprefix(BOM_UTF8))


def read_body(limit_bytes: int) -> bytes:
    # One byte more, because Werkzeug silently truncates a chunked body at this length.
    request.max_content_length = limit_bytes + 1
    with suppress(RequestEntityTooLarge):
        data = request.get_data(cache=False)
        if len(data) <= limit_bytes:
            return data
    raise too_large(limit_bytes)


def read_query(kind: type[T]) -> T:
    for name, values in request.args.lists():
        if len(values) > 1:
            raise invalid(name[:100], "is given more than once. Send one value.")
    return validation.convert(request.args.to_dict(), kind, from_text=True)


def reply(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, mimetype="application/json")


def response(plain: Reply) -> Response:
    return Response(plain.body, plain.status, plain.headers)


def as_problem(error: Exception) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, HTTPException):
        code = error.name.lower().replace(" ", "_")
        return Problem(error.code or 500, code, error.description or error.name)
    if isinstance(error, Unavailable):
        return unavailable(f"Redis is not available: {error}. Try again shortly.")
    if isinstance(error, OUTAGES):
        log.warning("The database is not available: %s", cause(error))
        return unavailable("The database is not available. Try again shortly.")
    log.error("A request failed", exc_info=error)
    return internal_error()


def error_response(error: Exception) -> Response:
    refused = response(refusal(as_problem(error)))
    if isinstance(error, MethodNotAllowed):
        refused.headers["Allow"] = ", ".join(error.valid_methods or ())
    return refused
