"""The Flask application."""

import time

from flask import Flask, Response, g, request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from werkzeug.routing import BaseConverter

from whicharm.problems import Problem, unavailable
from whicharm.web.api import admin, flask_io, scoping
from whicharm.web.api.flask_io import reply, response
from whicharm.web.api.handler import ROUTES, AdmittedCall
from whicharm.web.dashboard import site
from whicharm.web.messages import BASE_HEADERS, MAX_BODY_BYTES, Head, Healthy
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
    _add_probes_and_metrics(app, services)
    _add_decisions(app, services)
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


def _add_probes_and_metrics(app: Flask, services: Services) -> None:
    # HAProxy checks with OPTIONS, unless told otherwise.
    @app.route("/healthz", methods=["GET", "OPTIONS"])
    def alive() -> Response:
        return reply(Healthy("ok"))

    @app.route("/readyz", methods=["GET", "OPTIONS"])
    def ready() -> Response:
        if not services.shards.can_count():
            raise unavailable("Redis is being loaded from the history.")
        return reply(Healthy("ok"))

    @app.get("/metrics")
    def metrics() -> Response:
        scoping.admit(services.callers.authorise(request.headers.get("Authorization", ""), "viewer"))
        return Response(services.metrics.render(), content_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.before_request
    def start_timing() -> None:
        g.started = time.perf_counter()

    @app.after_request
    def count(response: Response) -> Response:
        route = request.url_rule.rule if request.url_rule else "unknown"
        services.metrics.count_request(route, response.status_code, time.perf_counter() - g.started)
        return response


def _add_decisions(app: Flask, services: Services) -> None:
    # Runs ahead of Flask's routing error, which would refuse a CORS preflight for its method.
    @app.before_request
    def decide() -> Response | None:
        headers = {name.lower().encode("latin-1"): value.encode("latin-1") for name, value in request.headers}
        head = Head(request.method, request.path, request.query_string, headers, request.remote_addr or "")
        if not isinstance(call := services.handler.admit(head), AdmittedCall):
            return call and response(call)
        try:
            body = flask_io.read_body(MAX_BODY_BYTES)
        except Problem as problem:
            return response(services.handler.refuse(head, problem))
        return response(services.confirmer.finish(services.handler.answer([(call, body)]))[0])

    for route in ROUTES:
        app.add_url_rule(route.rule, route.rule, methods=["POST"])
