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
    # plotly.js adds inline styles, which our CSP forbids, unless the page has elements with these ids.
    style_ids: list[str]


@cache
def bundle() -> Bundle:
    script = (files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    style_ids = [match.decode() for match in re.findall(rb'getElementById\("([0-9a-f]{64})"\)', script)]
    return Bundle(metadata.version("plotly"), gzip.compress(script, compresslevel=6), style_ids)


def serve(version: str) -> Response:
    """Serves plotly.js. The version is in the URL only so that browsers can cache the file for good."""
    headers = {"Cache-Control": f"max-age={_YEAR_SECONDS}", "Vary": "Accept-Encoding"}
    packed = bundle().packed
    if request.accept_encodings["gzip"]:
        return Response(packed, headers=headers | {"Content-Encoding": "gzip"}, mimetype="text/javascript")
    return Response(gzip.decompress(packed), headers=headers, mimetype="text/javascript")
