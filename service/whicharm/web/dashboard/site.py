"""Puts the dashboard's parts together."""

import gzip
from datetime import timedelta
from functools import cache
from importlib.resources import files

from flask import Blueprint, Flask, Response, render_template, request

from whicharm.web.dashboard import actions, sessions, views, words
from whicharm.web.inputs import MAX_BODY_BYTES
from whicharm.web.replies import as_problem, describe
from whicharm.web.services import Services

CONTENT_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
    " form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


def install(app: Flask, services: Services) -> None:
    sessions.configure(app, services.history.signer)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
    app.jinja_env.filters.update(words.FILTERS)
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    site = Blueprint("dashboard", __name__)
    site.register_blueprint(sessions.blueprint(services))
    for pages in (views.blueprint(services), actions.blueprint(services)):
        pages.before_request(lambda: sessions.guard(services))
        site.register_blueprint(pages)

    @site.get("/static/plotly-<version>.js")
    def plotly(version: str) -> Response:
        """The version is in the address only so that a browser can keep the file for good."""
        packed = "gzip" in request.accept_encodings
        response = Response(_plotly(packed), mimetype="text/javascript")
        response.cache_control.max_age = int(timedelta(days=365).total_seconds())
        response.content_encoding = "gzip" if packed else None
        response.vary.add("Accept-Encoding")
        return response

    @site.errorhandler(Exception)
    def explain(error: Exception) -> tuple[str, int]:
        problem = as_problem(error)
        return render_template("problem.html", problem=describe(problem)), problem.status

    @app.after_request
    def protect(response: Response) -> Response:
        if response.mimetype == "text/html":
            response.headers.update(
                {"Content-Security-Policy": CONTENT_POLICY, "Referrer-Policy": "same-origin"}
            )
        return response

    app.register_blueprint(site)


@cache
def _plotly(packed: bool) -> bytes:
    script = (files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    return gzip.compress(script, compresslevel=6) if packed else script
