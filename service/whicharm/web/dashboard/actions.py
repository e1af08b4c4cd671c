"""The forms. Each becomes the body that the API would be sent, and goes through the same code."""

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

_BOTH = ["GET", "POST"]


def blueprint(services: Services) -> Blueprint:
    pages, admin, reports = Blueprint("actions", __name__), services.admin, services.reports
    pages.before_request(lambda: sessions.guard(services))

    def update(name: str, **patch: Any) -> str:
        return admin.update(name, patch, g.caller.fingerprint).name

    @pages.before_request
    def require_admin() -> None:
        if g.caller.role != "admin":
            raise Problem(403, "forbidden", "A viewer key can change nothing. Sign in with an admin key.")

    @pages.route("/new", methods=_BOTH)
    def create() -> ResponseReturnValue:
        # Only the API takes a policy's parameters.
        policies = [(name, name) for name, kind in KINDS.items() if not kind.parameters]
        return _form(
            "create.html", lambda: admin.create(_draft(), g.caller.fingerprint)[0].name, policies=policies
        )

    @pages.route("/experiments/<name>/variants", methods=_BOTH)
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
        return _show(
            update(
                name, variants=[{"name": request.form["variant"], "enabled": bool(request.form["enabled"])}]
            )
        )

    @pages.post("/experiments/<name>/run")
    def run(name: str) -> ResponseReturnValue:
        return _show(update(name, state="running" if request.form["state"] == "running" else "paused"))

    @pages.route("/experiments/<name>/conclude", methods=_BOTH)
    def conclude(name: str) -> ResponseReturnValue:
        report = reports.report(name)
        return _form(
            "conclude.html",
            lambda: update(name, state="concluded", winner=request.form["winner"]),
            name=name,
            verdict=report.verdict,
            segments=report.segments,
            options=[(each.name, each.name) for each in report.variants if each.enabled],
        )

    @pages.route("/experiments/<name>/archive", methods=_BOTH)
    def archive(name: str) -> ResponseReturnValue:
        experiment = reports.experiment(name)
        served = experiment.definition.variants[experiment.default].name
        return _form("archive.html", lambda: update(name, state="archived"), name=name, served=served)

    @pages.route("/experiments/<name>/delete", methods=_BOTH)
    def delete(name: str) -> ResponseReturnValue:
        return _form("delete.html", lambda: admin.delete(name), name=reports.experiment(name).name)

    return pages


def _form(template: str, act: Callable[[], str | None], **context: Any) -> ResponseReturnValue:
    """`act` gives the experiment to show next."""
    if request.method != "POST":
        return render_template(template, **context)
    try:
        return _show(act())
    except Problem as problem:
        # `variants[2].name` is shown beside `variants`.
        path = (problem.field or "").replace("[", ".").split(".")
        problem.field = next(
            (part for part in reversed(path) if part in request.form and part != "name"), path[0]
        )
        return render_template(template, error=problem, **context), problem.status


def _show(name: str | None) -> ResponseReturnValue:
    return redirect(url_for("dashboard.views.experiment", name=name) if name else "/", 303)


def _draft() -> dict[str, Any]:
    form = request.form
    lines = {
        field: list(filter(None, map(str.strip, form[field].split("\n"))))
        for field in ("variants", "segments")
    }
    if len(lines["variants"]) < 2:
        raise invalid("variants", "needs two or more, one on each line.")
    texts = {field: form[field].strip() for field in ("name", "goal", "policy", "description")}
    return (
        texts
        | lines
        | {"window_seconds": _json("window_seconds"), "reward_range": [0, _json("reward_range")]}
        | {"public": bool(form.get("public"))}
    )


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
