"""Installs the dashboard in the Flask application."""

from flask import Blueprint, Flask, Response, render_template

from whicharm.problems import describe
from whicharm.web.api.flask_io import as_problem
from whicharm.web.dashboard import actions, plotly, sessions, views, words
from whicharm.web.messages import MAX_BODY_BYTES
from whicharm.web.services import Services

CONTENT_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
    " form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


def install(app: Flask, services: Services) -> None:
    sessions.configure(app, services.reports.signer)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
    app.jinja_env.filters.update(words.FILTERS)
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    site = Blueprint("dashboard", __name__)
    site.register_blueprint(sessions.blueprint(services))
    site.register_blueprint(views.blueprint(services))
    site.register_blueprint(actions.blueprint(services))
    site.add_url_rule("/static/plotly-<version>.js", "plotly", plotly.serve)

    @site.errorhandler(Exception)
    def explain(error: Exception) -> tuple[str, int]:
        problem = as_problem(error)
        return render_template("problem.html", problem=describe(problem)), problem.status

    @app.after_request
    def protect(response: Response) -> Response:
        if response.mimetype == "text/html":
            response.headers["Content-Security-Policy"] = CONTENT_POLICY
            response.headers["Referrer-Policy"] = "same-origin"
        return response

    app.register_blueprint(site)
