"""The Flask application."""

from flask import Flask, Response
from werkzeug.routing import BaseConverter

from whicharm.web import admin_routes, decision_routes, status_routes
from whicharm.web.dashboard import site
from whicharm.web.messages import STANDING_HEADERS
from whicharm.web.openapi import routes as openapi_routes
from whicharm.web.replies import handle_errors
from whicharm.web.services import Services


class _Text(BaseConverter):
    """The rest of the path, whatever it holds: a user id can have slashes and line breaks."""

    regex = r"[\s\S]+"
    part_isolating = False


def create(services: Services) -> Flask:
    app = Flask(__name__)
    app.config["PROVIDE_AUTOMATIC_OPTIONS"] = False
    app.url_map.merge_slashes = False
    app.url_map.converters["text"] = _Text
    handle_errors(app)
    app.register_blueprint(status_routes.blueprint(services))
    app.register_blueprint(decision_routes.blueprint(services))
    app.register_blueprint(admin_routes.blueprint(services))
    app.register_blueprint(openapi_routes.blueprint())
    site.install(app, services)
    services.metrics.name_routes(rule.rule for rule in app.url_map.iter_rules())

    @app.after_request
    def add_headers(response: Response) -> Response:
        for name, value in STANDING_HEADERS:
            response.headers.setdefault(name, value)
        return response

    return app
