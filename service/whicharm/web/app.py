"""The Flask application."""

from flask import Blueprint, Flask, Response, request
from werkzeug.routing import BaseConverter

from whicharm.problems import Problem
from whicharm.web.api import admin, flask_io, status
from whicharm.web.api.flask_io import response
from whicharm.web.api.handler import ROUTES, AdmittedCall
from whicharm.web.dashboard import site
from whicharm.web.messages import BASE_HEADERS, MAX_BODY_BYTES, Head
from whicharm.web.openapi import page as openapi_routes
from whicharm.web.services import Services


class _RestOfPath(BaseConverter):
    """Matches the rest of the path, since a user id can contain slashes and line breaks."""

    regex = r"[\s\S]+"
    part_isolating = False


def create(services: Services) -> Flask:
    app = Flask(__name__)
    app.config["PROVIDE_AUTOMATIC_OPTIONS"] = False
    app.url_map.merge_slashes = False
    app.url_map.converters["text"] = _RestOfPath
    app.register_error_handler(Exception, flask_io.error_response)
    app.register_blueprint(status.blueprint(services))
    app.register_blueprint(_decision_routes(services))
    app.register_blueprint(admin.blueprint(services))
    app.register_blueprint(openapi_routes.blueprint())
    site.install(app, services)
    services.metrics.name_routes(rule.rule for rule in app.url_map.iter_rules())

    @app.after_request
    def add_headers(response: Response) -> Response:
        for name, value in BASE_HEADERS:
            response.headers.setdefault(name, value)
        return response

    return app


def _decision_routes(services: Services) -> Blueprint:
    routes, handler = Blueprint("decisions", __name__), services.handler

    # Runs ahead of Flask's routing error, which would refuse a CORS preflight for its method.
    @routes.before_app_request
    def decide() -> Response | None:
        headers = {name.lower().encode("latin-1"): value.encode("latin-1") for name, value in request.headers}
        head = Head(request.method, request.path, request.query_string, headers, request.remote_addr or "")
        if not isinstance(call := handler.admit(head), AdmittedCall):
            return call and response(call)
        try:
            body = flask_io.read_body(MAX_BODY_BYTES)
        except Problem as problem:
            return response(handler.refuse(head, problem))
        return response(services.confirmer.finish(handler.answer([(call, body)]))[0])

    for number, route in enumerate(ROUTES):
        routes.add_url_rule(route.rule, str(number), methods=["POST"])
    return routes
