"""Reads a request's body and query within their limits."""

from codecs import BOM_UTF8
from typing import Any, TypeVar

from flask import request
from werkzeug.exceptions import RequestEntityTooLarge

from whicharm.model import payloads, validation
from whicharm.problems import invalid
from whicharm.web.messages import MAX_ADMIN_BODY_BYTES, MAX_BODY_BYTES, too_large

T = TypeVar("T")


def body() -> Any:
    """JSON, whatever the Content-Type says."""
    return validation.parse(read(MAX_BODY_BYTES).removeprefix(BOM_UTF8))


def definition() -> Any:
    return payloads.parse_definition(read(MAX_ADMIN_BODY_BYTES).removeprefix(BOM_UTF8))


def read(limit_bytes: int) -> bytes:
    # One byte more, because a chunked body is cut at this length without a word.
    request.max_content_length = limit_bytes + 1
    try:
        data = request.get_data(cache=False)
    except RequestEntityTooLarge:
        raise too_large(limit_bytes) from None
    if len(data) > limit_bytes:
        raise too_large(limit_bytes)
    return data


def query(kind: type[T]) -> T:
    for name, values in request.args.lists():
        if len(values) > 1:
            raise invalid(name[:100], "is given more than once. Send one value.")
    return validation.convert(request.args.to_dict(), kind, from_text=True)
