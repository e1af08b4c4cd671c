"""plotly.js, served from the installed package."""

import gzip
import re
from functools import cache
from importlib import metadata
from importlib.resources import files
from typing import NamedTuple

from flask import Response, request

_YEAR_SECONDS = 365 * 86_400


class Bundle(NamedTuple):
    version: str
    packed: bytes
    # Of the inline styles that it adds for maps, unless the page has an element with that id.
    style_ids: list[str]


@cache
def bundle() -> Bundle:
    script = (files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    style_ids = [each.decode() for each in re.findall(rb'getElementById\("([0-9a-f]{64})"\)', script)]
    return Bundle(metadata.version("plotly"), gzip.compress(script, compresslevel=6), style_ids)


def serve(version: str) -> Response:
    """The version is in the address only so that a browser can keep the file for good."""
    headers, packed = (
        {"Cache-Control": f"max-age={_YEAR_SECONDS}", "Vary": "Accept-Encoding"},
        bundle().packed,
    )
    if request.accept_encodings["gzip"]:
        return Response(packed, headers=headers | {"Content-Encoding": "gzip"}, mimetype="text/javascript")
    return Response(gzip.decompress(packed), headers=headers, mimetype="text/javascript")
