"""The routes under /admin."""

from collections.abc import Iterator
from typing import Annotated, Literal

from flask import Blueprint, Response, g, request
from msgspec import Raw, Struct, to_builtins
from msgspec.structs import asdict

from whicharm.admin.changes import Seen
from whicharm.history.changes import Change, Log
from whicharm.model import validation
from whicharm.model.access import Caller
from whicharm.model.experiment import Experiment
from whicharm.model.named_keys import ListedKey
from whicharm.model.overrides import AnyDefinition, concealed
from whicharm.model.requests import Text, as_text
from whicharm.model.validation import means
from whicharm.reports.export import Format
from whicharm.reports.reader import ChangesQuery, LogQuery, Search
from whicharm.reports.retired import RetiredQuery
from whicharm.web.api import flask_io, scoping
from whicharm.web.api.flask_io import reply
from whicharm.web.api.scoping import keeps_to_scope
from whicharm.web.callers import Callers, lapsed
from whicharm.web.services import Services

MEDIA_TYPES = {"csv": "text/csv", "jsonl": "application/x-ndjson"}


class Erasure(Struct, forbid_unknown_fields=True):
    user_id: Annotated[Text | int, means("An integer stands for its digits.")]


class Erased(Struct):
    status: Literal["erased"]


class ExperimentChange(Change):
    fields: Annotated[dict[str, Raw], means("The same as `after`.")]


class Changes(Log):
    changes: list[ExperimentChange]  # type: ignore[assignment]


class KeyList(Struct):
    keys: list[ListedKey]


class ApplyQuery(Struct, forbid_unknown_fields=True):
    dry_run: Annotated[bool, means("Answers as usual, but changes nothing.")] = False


class ExportQuery(Struct, forbid_unknown_fields=True):
    format: Annotated[
        Format, means("`jsonl` is verbatim; `csv` guards text against being run as a formula.")
    ] = "csv"


def authorise(callers: Callers, method: str, authorization: str) -> Caller:
    return callers.authorise(authorization, "viewer" if method in ("GET", "HEAD") else "admin")


def blueprint(services: Services) -> Blueprint:
    routes = Blueprint("admin", __name__, url_prefix="/admin")
    admin, reports = services.admin, services.reports

    @routes.before_request
    def identify() -> None:
        scoping.admit(authorise(services.callers, request.method, request.headers.get("Authorization", "")))

    routes.before_request(services.require_database)

    @routes.post("/erasures")
    def erase() -> Response:
        user_id = validation.convert(flask_io.read_json(), Erasure).user_id
        services.eraser.erase(str(as_text(user_id, "user_id")), g.caller)
        return reply(Erased("erased"))

    @routes.post("/keys")
    def create_key() -> Response:
        return reply(services.keys.create(flask_io.read_json(), g.caller), 201)

    @routes.get("/keys")
    def list_keys() -> Response:
        services.callers.authorise(request.headers["Authorization"], "admin")
        return reply(KeyList(services.keys.listing()))

    @routes.delete("/keys/<key_name>")
    def revoke_key(key_name: str) -> Response:
        services.keys.revoke(key_name, g.caller)
        services.callers.refresh()
        return Response(status=204)

    @routes.get("/changes")
    @keeps_to_scope
    def log() -> Response:
        return reply(reports.log(flask_io.read_query(LogQuery), g.caller.scope))

    @routes.get("/summary")
    @keeps_to_scope
    def summary() -> Response:
        return reply(reports.summary(g.caller.scope))

    @routes.post("/experiments")
    @keeps_to_scope
    def create() -> Response:
        definition, is_new = admin.create(flask_io.read_definition(), g.caller)
        return reply(definition, 201 if is_new else 200)

    @routes.post("/apply")
    @keeps_to_scope
    def apply() -> Response:
        dry_run = flask_io.read_query(ApplyQuery).dry_run
        return reply(admin.apply(flask_io.read_definition(), g.caller, dry_run, _if_match()))

    @routes.get("/experiments")
    @keeps_to_scope
    def search() -> Response:
        listing = reports.search(flask_io.read_query(Search), g.caller.scope)
        listing.experiments = list(map(_for_the_caller, listing.experiments))
        return reply(listing)

    @routes.get("/experiments/<name>")
    def show(name: str) -> Response:
        return _tagged(reports.experiment(name))

    @routes.patch("/experiments/<name>")
    def update(name: str) -> Response:
        return _tagged(admin.update(name, flask_io.read_definition(), g.caller, _if_match()))

    @routes.delete("/experiments/<name>")
    def delete(name: str) -> Response:
        admin.delete(name, g.caller, _if_match())
        return Response(status=204)

    @routes.get("/experiments/<name>/users/<text:user_id>")
    def user(name: str, user_id: str) -> Response:
        return reply(admin.decision_of(name, user_id))

    @routes.get("/experiments/<name>/changes")
    def changes(name: str) -> Response:
        page = reports.changes(name, flask_io.read_query(ChangesQuery))
        listed = [ExperimentChange(**asdict(each), fields=each.after) for each in page.changes]
        return reply(Changes(listed, page.next))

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


def _while_key_holds(chunks: Iterator[bytes], callers: Callers, caller: Caller) -> Iterator[bytes]:
    for chunk in chunks:
        if not callers.holds(caller):
            raise lapsed()
        yield chunk


def download(services: Services, name: str) -> Response:
    format = flask_io.read_query(ExportQuery).format
    chunks = services.reports.export(name, format, user_ids=g.caller.role == "admin")
    response = Response(_while_key_holds(chunks, services.callers, g.caller), mimetype=MEDIA_TYPES[format])
    response.headers.set("Content-Disposition", "attachment", filename=f"{name}.{format}")
    if since := services.reports.trials_since(name):
        response.headers["Whicharm-Trials-Since"] = to_builtins(since)
    return response
