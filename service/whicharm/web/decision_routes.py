"""The decision handler behind Flask. Under `serve`, the server calls the handler itself."""

from flask import Blueprint, Response, request

from whicharm.problems import Problem
from whicharm.web import inputs
from whicharm.web.handler import ROUTES, Call
from whicharm.web.messages import MAX_BODY_BYTES, Head
from whicharm.web.replies import response
from whicharm.web.services import Services


def blueprint(services: Services) -> Blueprint:
    routes, handler = Blueprint("decisions", __name__), services.handler

    # Before routing, which would refuse a preflight's method.
    @routes.before_app_request
    def decide() -> Response | None:
        headers = {name.lower().encode("latin-1"): value.encode("latin-1") for name, value in request.headers}
        head = Head(request.method, request.path, request.query_string, headers, request.remote_addr or "")
        if not isinstance(call := handler.admit(head), Call):
            return call and response(call)
        try:
            body = inputs.read(MAX_BODY_BYTES)
        except Problem as problem:
            return response(handler.refuse(head, problem))
        return response(services.confirmer.finish(handler.answer([(call, body)]))[0])

    for number, route in enumerate(ROUTES):
        routes.add_url_rule(route.rule, str(number), methods=["POST"])
    return routes
