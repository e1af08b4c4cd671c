"""Installs the dashboard in the Flask application."""

from urllib.parse import quote

from flask import Blueprint, Flask, Response, redirect, render_template, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import NotFound

from whicharm.plain.labels import reworded
from whicharm.web.api.flask_io import as_problem, error_response
from whicharm.web.dashboard import changes, charts, editing, filters, keys, sessions, views
from whicharm.web.messages import MAX_BODY_BYTES
from whicharm.web.services import Services

CONTENT_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
    " form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_TITLES = {
    403: "Not allowed",
    404: "Not found",
    412: "This has changed",
    500: "Something failed",
    503: "Not available",
}
# By problem code: replacements for API messages that would make no sense on a page.
_WORDS = {
    "has_trials": "The experiment has had visitors, so archive it before you delete it.",
    "not_found": "There is no such page.",
    "unknown_experiment": "No experiment has this name. It may have been deleted.",
}


def install(app: Flask, services: Services) -> None:
    sessions.configure(app, services.reports.signer)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
    app.jinja_env.filters.update(filters.FILTERS, described=changes.described)
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    site = Blueprint("dashboard", __name__)
    site.register_blueprint(sessions.blueprint(services))
    site.register_blueprint(views.blueprint(services))
    site.register_blueprint(editing.blueprint(services))
    site.register_blueprint(keys.blueprint(services))
    site.add_url_rule("/static/plotly-<version>.js", "plotly", charts.serve_plotly)

    @site.errorhandler(Exception)
    def explain(error: Exception) -> tuple[str, int]:
        problem = as_problem(error)
        words = _WORDS.get(problem.code) or reworded(problem.detail)
        name = (
            None
            if problem.status == 404 or problem.code == "out_of_scope"
            else (request.view_args or {}).get("name")
        )
        title = _TITLES.get(problem.status, "That cannot be done")
        return render_template("problem.html", title=title, words=words, name=name), problem.status

    @app.errorhandler(NotFound)
    def not_found(error: NotFound) -> ResponseReturnValue:
        """Answers an unknown path: with a redirect or an HTML page for a browser, and otherwise with JSON."""
        if request.method != "GET" or "text/html" not in request.headers.get("Accept", ""):
            return error_response(error)
        if app.url_map.bind("").test(path := request.path.rstrip("/") or "/") and not path.startswith("//"):
            return redirect(f"{quote(path)}?{request.query_string.decode('latin-1')}".removesuffix("?"), 308)
        return explain(error)

    @app.after_request
    def protect(response: Response) -> Response:
        if response.mimetype == "text/html":
            response.headers["Content-Security-Policy"] = CONTENT_POLICY
            response.headers["Referrer-Policy"] = "same-origin"
        return response

    app.register_blueprint(site)
