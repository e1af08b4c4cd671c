"""Reads a request's body and query within their limits."""

from codecs import BOM_UTF8
from typing import Any, TypeVar

from flask import request
from werkzeug.exceptions import RequestEntityTooLarge

from whicharm.model import payloads, validation
from whicharm.problems import Problem, invalid

T = TypeVar("T")

MIB = 1024 * 1024
MAX_BODY_BYTES = MIB
MAX_ADMIN_BODY_BYTES = 16 * MIB


def body() -> Any:
    """JSON, whatever the Content-Type says."""
    return validation.parse(_read(MAX_BODY_BYTES))


def definition() -> Any:
    return payloads.parse_definition(_read(MAX_ADMIN_BODY_BYTES))


def _read(limit_bytes: int) -> bytes:
    too_large = Problem(
        413, "body_too_large", f"The body is over {limit_bytes // MIB} MiB. Send less at once."
    )
    # One byte more, because a chunked body is cut at this length without a word.
    request.max_content_length = limit_bytes + 1
    try:
        data = request.get_data()
    except RequestEntityTooLarge:
        raise too_large from None
    if len(data) > limit_bytes:
        raise too_large
    return data.removeprefix(BOM_UTF8)


def query(kind: type[T]) -> T:
    for name, values in request.args.lists():
        if len(values) > 1:
            raise invalid(name[:100], "is given more than once. Send one value.")
    return validation.convert(request.args.to_dict(), kind, from_text=True)
