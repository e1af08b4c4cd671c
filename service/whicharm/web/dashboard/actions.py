"""The dashboard's forms. Each builds the body of an admin API call, and goes through the same code."""

from collections.abc import Callable
from typing import Any

from flask import Blueprint, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue
from msgspec import Raw

from whicharm.model import payloads, validation
from whicharm.policies import KINDS
from whicharm.problems import Problem, invalid
from whicharm.web.dashboard import sessions
from whicharm.web.services import Services

_GET_AND_POST = ["GET", "POST"]


def blueprint(services: Services) -> Blueprint:
    pages, admin, reports = Blueprint("actions", __name__), services.admin, services.reports
    pages.before_request(lambda: sessions.guard(services))

    def update(name: str, **patch: Any) -> str:
        return admin.update(name, patch, g.caller.fingerprint).name

    @pages.before_request
    def require_admin() -> None:
        if g.caller.role != "admin":
            raise Problem(403, "forbidden", "A viewer key can change nothing. Sign in with an admin key.")

    @pages.route("/new", methods=_GET_AND_POST)
    def create() -> ResponseReturnValue:
        # Only the API takes a policy's parameters.
        policies = [(name, name) for name, kind in KINDS.items() if not kind.parameters]
        return _form(
            "create.html", lambda: admin.create(_draft(), g.caller.fingerprint)[0].name, policies=policies
        )

    @pages.route("/experiments/<name>/variants", methods=_GET_AND_POST)
    def add_variant(name: str) -> ResponseReturnValue:
        def add() -> str:
            variant = request.form["variants"].strip()
            if variant in experiment.positions:
                raise invalid("variants", "has one of that name already.")
            return update(name, variants=[{"name": variant, "payload": _payload()}])

        experiment = reports.experiment(name)
        return _form("add_variant.html", add, name=name)

    @pages.post("/experiments/<name>/switch")
    def switch_variant(name: str) -> ResponseReturnValue:
        variant = {"name": request.form["variant"], "enabled": bool(request.form["enabled"])}
        return _show(update(name, variants=[variant]))

    @pages.post("/experiments/<name>/run")
    def run(name: str) -> ResponseReturnValue:
        return _show(update(name, state="running" if request.form["state"] == "running" else "paused"))

    @pages.route("/experiments/<name>/conclude", methods=_GET_AND_POST)
    def conclude(name: str) -> ResponseReturnValue:
        report = reports.report(name)
        return _form(
            "conclude.html",
            lambda: update(name, state="concluded", winner=request.form["winner"]),
            name=name,
            verdict=report.verdict,
            segments=report.segments,
            features=report.features,
            options=[(variant.name, variant.name) for variant in report.variants if variant.enabled],
        )

    @pages.route("/experiments/<name>/archive", methods=_GET_AND_POST)
    def archive(name: str) -> ResponseReturnValue:
        experiment = reports.experiment(name)
        served = experiment.definition.variants[experiment.default].name
        return _form("archive.html", lambda: update(name, state="archived"), name=name, served=served)

    @pages.route("/experiments/<name>/delete", methods=_GET_AND_POST)
    def delete(name: str) -> ResponseReturnValue:
        return _form("delete.html", lambda: admin.delete(name), name=reports.experiment(name).name)

    return pages


def _form(template: str, act: Callable[[], str | None], **context: Any) -> ResponseReturnValue:
    """Shows a form, or on POST calls `act` and redirects to the experiment whose name it returns."""
    if request.method != "POST":
        return render_template(template, **context)
    try:
        return _show(act())
    except Problem as problem:
        # Shows the error beside the nearest form field: `variants[2].name` beside `variants`.
        path = (problem.field or "").replace("[", ".").split(".")
        in_form = [part for part in path if part in request.form and part != "name"]
        problem.field = in_form[-1] if in_form else path[0]
        return render_template(template, error=problem, **context), problem.status


def _show(name: str | None) -> ResponseReturnValue:
    return redirect(url_for("dashboard.views.experiment", name=name) if name else "/", 303)


def _draft() -> dict[str, Any]:
    form = request.form
    lists = {field: _lines(form.get(field, "")) for field in ("variants", "segments", "features")}
    if len(lists["variants"]) < 2:
        raise invalid("variants", "needs two or more, one on each line.")
    texts = {field: form[field].strip() for field in ("name", "goal", "policy", "description")}
    numbers = {"window_seconds": _json("window_seconds"), "reward_range": [0, _json("reward_range")]}
    return texts | lists | numbers | {"public": bool(form.get("public"))}


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


def _payload() -> Raw:
    if not request.form["payload"].strip():
        return payloads.NULL
    _json("payload", "JSON: put text in double quotes")
    return payloads.checked(request.form["payload"].encode(), "payload")


def _json(field: str, wanted: str = "a number, such as 500 or 99.5") -> Any:
    try:
        return validation.parse(request.form[field].encode())
    except Problem:
        raise invalid(field, f"must be {wanted}.") from None
