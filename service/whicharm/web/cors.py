"""Lets pages of the listed origins read the answers of the routes that a browser needs."""

from flask import Flask, Response, request

_PATHS = ("/choose", "/choose/batch", "/reward", "/reward/batch")
_ONE_FLAG = "/ofrep/v1/evaluate/flags/"
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "POST",
    "Access-Control-Allow-Headers": "Authorization, Content-Type, X-API-Key",
    "Access-Control-Max-Age": "7200",
}


def headers(origins: frozenset[str], path: str, origin: str | None) -> dict[str, str]:
    if origin is None or origin not in origins or not (path in _PATHS or path.startswith(_ONE_FLAG)):
        return {}
    return {
        "Access-Control-Allow-Origin": origin,
        # A beacon always asks to send cookies, and is dropped unseen if it may not. These routes read none.
        "Access-Control-Allow-Credentials": "true",
        "Access-Control-Expose-Headers": "Retry-After",
        "Vary": "Origin",
    }


def install(app: Flask, origins: frozenset[str]) -> None:
    @app.before_request
    def preflight() -> Response | None:
        if request.method == "OPTIONS" and headers(origins, request.path, request.origin):
            return Response(status=204, headers=_PREFLIGHT)
        return None

    @app.after_request
    def share(response: Response) -> Response:
        response.headers.update(headers(origins, request.path, request.origin))
        return response
