"""/openapi.json and /docs, which need no key."""

from flask import Blueprint, Response, render_template

from whicharm.web.openapi import wording
from whicharm.web.openapi.document import document
from whicharm.web.replies import reply


def blueprint() -> Blueprint:
    routes = Blueprint("openapi", __name__)

    @routes.get("/openapi.json")
    def spec() -> Response:
        return reply(document())

    @routes.get("/docs")
    def page() -> str:
        spec = document()
        calls = {
            tag["name"]: [
                (method, path, operation)
                for path, methods in spec["paths"].items()
                for method, operation in methods.items()
                if tag["name"] in operation["tags"]
            ]
            for tag in spec["tags"]
        }
        return render_template("api.html", spec=spec, calls=calls, wording=wording)

    return routes
