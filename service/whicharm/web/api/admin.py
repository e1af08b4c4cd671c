"""The routes under /admin."""

from typing import Annotated, Literal

from flask import Blueprint, Response, g, request
from msgspec import Struct, to_builtins

from whicharm.admin.changes import Seen
from whicharm.history.experiments import Change
from whicharm.model import validation
from whicharm.model.experiment import Experiment
from whicharm.model.overrides import AnyDefinition, concealed
from whicharm.model.requests import Text, as_text
from whicharm.model.validation import means
from whicharm.reports.export import Format
from whicharm.reports.reader import Search
from whicharm.reports.retired import RetiredQuery
from whicharm.web.api import flask_io
from whicharm.web.api.flask_io import reply
from whicharm.web.auth import Caller, Keys
from whicharm.web.services import Services

MEDIA_TYPES = {"csv": "text/csv", "jsonl": "application/x-ndjson"}


class Erasure(Struct, forbid_unknown_fields=True):
    user_id: Annotated[Text | int, means("An integer stands for its digits.")]


class Erased(Struct):
    status: Literal["erased"]


class Changes(Struct):
    changes: list[Change]


class ApplyQuery(Struct, forbid_unknown_fields=True):
    dry_run: Annotated[bool, means("Answers as usual, but changes nothing.")] = False


class ExportQuery(Struct, forbid_unknown_fields=True):
    format: Annotated[
        Format, means("`jsonl` is verbatim; `csv` guards text against being run as a formula.")
    ] = "csv"


def authorise(keys: Keys, method: str, authorization: str) -> Caller:
    return keys.authorise(authorization, "viewer" if method in ("GET", "HEAD") else "admin")


def blueprint(services: Services) -> Blueprint:
    routes = Blueprint("admin", __name__, url_prefix="/admin")
    admin, reports = services.admin, services.reports

    @routes.before_request
    def identify() -> None:
        g.caller = authorise(services.keys, request.method, request.headers.get("Authorization", ""))

    routes.before_request(services.require_database)

    @routes.post("/erasures")
    def erase() -> Response:
        user_id = validation.convert(flask_io.read_json(), Erasure).user_id
        services.eraser.erase(str(as_text(user_id, "user_id")))
        return reply(Erased("erased"))

    @routes.get("/summary")
    def summary() -> Response:
        return reply(reports.summary())

    @routes.post("/experiments")
    def create() -> Response:
        definition, is_new = admin.create(flask_io.read_definition(), g.caller.fingerprint)
        return reply(definition, 201 if is_new else 200)

    @routes.post("/apply")
    def apply() -> Response:
        dry_run = flask_io.read_query(ApplyQuery).dry_run
        return reply(admin.apply(flask_io.read_definition(), g.caller.fingerprint, dry_run, _if_match()))

    @routes.get("/experiments")
    def search() -> Response:
        listing = reports.search(flask_io.read_query(Search))
        listing.experiments = list(map(_for_the_caller, listing.experiments))
        return reply(listing)

    @routes.get("/experiments/<name>")
    def show(name: str) -> Response:
        return _tagged(reports.experiment(name))

    @routes.patch("/experiments/<name>")
    def update(name: str) -> Response:
        return _tagged(admin.update(name, flask_io.read_definition(), g.caller.fingerprint, _if_match()))

    @routes.delete("/experiments/<name>")
    def delete(name: str) -> Response:
        admin.delete(name, _if_match())
        return Response(status=204)

    @routes.get("/experiments/<name>/users/<text:user_id>")
    def user(name: str, user_id: str) -> Response:
        return reply(admin.decision_of(name, user_id))

    @routes.get("/experiments/<name>/changes")
    def changes(name: str) -> Response:
        return reply(Changes(reports.changes(name)))

    @routes.get("/experiments/<name>/history")
    def export(name: str) -> Response:
        return download(services, name)

    @routes.get("/experiments/<name>/report")
    def report(name: str) -> Response:
        return reply(reports.report(name))

    @routes.get("/experiments/<name>/retired")
    def retired(name: str) -> Response:
        return reply(reports.retired(name, flask_io.read_query(RetiredQuery)))

    @routes.get("/experiments/<name>/regret")
    def regret(name: str) -> Response:
        return reply(reports.regret(name))

    return routes


def _for_the_caller(definition: AnyDefinition) -> AnyDefinition:
    return definition if g.caller.role == "admin" else concealed(definition)


def _tagged(experiment: Experiment) -> Response:
    response = reply(_for_the_caller(experiment.definition))
    response.set_etag(experiment.etag)
    return response


def _if_match() -> Seen:
    if "If-Match" not in request.headers or request.if_match.star_tag:
        return None
    # A proxy that compresses a reply makes its ETag weak.
    return request.if_match.as_set(include_weak=True)


def download(services: Services, name: str) -> Response:
    format = flask_io.read_query(ExportQuery).format
    chunks = services.reports.export(name, format, user_ids=g.caller.role == "admin")
    response = Response(chunks, mimetype=MEDIA_TYPES[format])
    response.headers.set("Content-Disposition", "attachment", filename=f"{name}.{format}")
    if since := services.reports.trials_since(name):
        response.headers["Whicharm-Trials-Since"] = to_builtins(since)
    return response
