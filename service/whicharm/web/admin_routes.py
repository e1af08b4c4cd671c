"""The routes under /admin."""

from typing import Literal

from flask import Blueprint, Response, g, request
from msgspec import Struct

from whicharm.history.experiments import Change
from whicharm.history.export import Format
from whicharm.history.reader import Search
from whicharm.model import validation
from whicharm.model.decisions import Text, as_text
from whicharm.web import inputs
from whicharm.web.auth import Caller, Keys
from whicharm.web.replies import reply
from whicharm.web.services import Services

MEDIA_TYPES = {"csv": "text/csv", "jsonl": "application/x-ndjson"}


class Erasure(Struct, forbid_unknown_fields=True):
    user_id: Text | int


class Erased(Struct):
    status: Literal["erased"]


class Changes(Struct):
    changes: list[Change]


class ExportQuery(Struct, forbid_unknown_fields=True):
    format: Format = "csv"


def authorise(keys: Keys, method: str, authorization: str) -> Caller:
    return keys.authorise(authorization, "viewer" if method in ("GET", "HEAD") else "admin")


def blueprint(services: Services) -> Blueprint:
    routes = Blueprint("admin", __name__, url_prefix="/admin")
    admin, history = services.admin, services.history

    @routes.before_request
    def identify() -> None:
        g.caller = authorise(services.keys, request.method, request.headers.get("Authorization", ""))

    @routes.before_request
    def require_database() -> None:
        services.require_database()

    @routes.post("/erasures")
    def erase() -> Response:
        user_id = validation.convert(inputs.body(), Erasure).user_id
        services.eraser.erase(str(as_text(user_id, "user_id")))
        return reply(Erased("erased"))

    @routes.get("/summary")
    def summary() -> Response:
        return reply(history.summary())

    @routes.post("/experiments")
    def create() -> Response:
        definition, is_new = admin.create(inputs.definition(), g.caller.fingerprint)
        return reply(definition, 201 if is_new else 200)

    @routes.get("/experiments")
    def search() -> Response:
        return reply(history.search(inputs.query(Search)))

    @routes.get("/experiments/<name>")
    def show(name: str) -> Response:
        return reply(history.experiment(name).definition)

    @routes.patch("/experiments/<name>")
    def update(name: str) -> Response:
        return reply(admin.update(name, inputs.definition(), g.caller.fingerprint))

    @routes.delete("/experiments/<name>")
    def delete(name: str) -> Response:
        admin.delete(name)
        return Response(status=204)

    @routes.get("/experiments/<name>/users/<text:user_id>")
    def user(name: str, user_id: str) -> Response:
        return reply(admin.decision_of(name, user_id))

    @routes.get("/experiments/<name>/changes")
    def changes(name: str) -> Response:
        return reply(Changes(history.changes(name)))

    @routes.get("/experiments/<name>/history")
    def export(name: str) -> Response:
        return download(services, name)

    @routes.get("/experiments/<name>/report")
    def report(name: str) -> Response:
        return reply(history.report(name))

    @routes.get("/experiments/<name>/regret")
    def regret(name: str) -> Response:
        return reply(history.regret(name))

    return routes


def download(services: Services, name: str) -> Response:
    format = inputs.query(ExportQuery).format
    chunks = services.history.export(name, format, user_ids=g.caller.role == "admin")
    response = Response(chunks, mimetype=MEDIA_TYPES[format])
    response.headers.set("Content-Disposition", "attachment", filename=f"{name}.{format}")
    return response
