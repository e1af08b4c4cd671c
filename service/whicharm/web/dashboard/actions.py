"""The buttons that change an experiment's state. Each fails if its page showed an older version."""

from typing import Any

from flask import Blueprint, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from whicharm.model.experiment import Experiment
from whicharm.problems import changed
from whicharm.web.dashboard import sessions
from whicharm.web.dashboard.standing import preselected, standings, switch_warnings
from whicharm.web.services import Services

GET_AND_POST = ["GET", "POST"]


def blueprint(services: Services) -> Blueprint:
    pages, admin, reports = Blueprint("actions", __name__), services.admin, services.reports
    pages.before_request(lambda: sessions.guard(services, "admin"))

    def update(name: str, **patch: Any) -> ResponseReturnValue:
        return show(admin.update(name, patch, g.caller.fingerprint, {_seen()}).name)

    def confirm(template: str, name: str) -> ResponseReturnValue:
        detail = reports.detail(name)
        if detail.experiment.definition.state == "archived":
            return show(name)
        return render_template(
            template,
            experiment=detail.experiment,
            report=detail.report,
            standings=standings(detail),
            preselected=preselected(detail),
        )

    @pages.post("/experiments/<name>/switch")
    def switch_variant(name: str) -> ResponseReturnValue:
        variant, enabled = request.form["variant"], bool(request.form["enabled"])
        experiment = as_seen(services, name)
        is_confirmed = "confirmed" in request.form
        if not is_confirmed and (warnings := switch_warnings(reports.detail(name), variant, enabled)):
            return render_template(
                "switch.html", experiment=experiment, variant=variant, enabled=enabled, warnings=warnings
            )
        return update(name, variants=[{"name": variant, "enabled": enabled}])

    @pages.post("/experiments/<name>/run")
    def run(name: str) -> ResponseReturnValue:
        return update(name, state="running" if request.form["state"] == "running" else "paused")

    @pages.route("/experiments/<name>/conclude", methods=GET_AND_POST)
    def conclude(name: str) -> ResponseReturnValue:
        if request.method == "POST":
            return update(name, state="concluded", winner=request.form["winner"])
        return confirm("conclude.html", name)

    @pages.route("/experiments/<name>/archive", methods=GET_AND_POST)
    def archive(name: str) -> ResponseReturnValue:
        return update(name, state="archived") if request.method == "POST" else confirm("archive.html", name)

    @pages.route("/experiments/<name>/delete", methods=GET_AND_POST)
    def delete(name: str) -> ResponseReturnValue:
        if request.method != "POST":
            experiment, report, *_ = reports.detail(name)
            return render_template("delete.html", experiment=experiment, report=report)
        admin.delete(name, {_seen()})
        return redirect("/", 303)

    return pages


def _seen() -> str:
    return request.form.get("seen", "")


def as_seen(services: Services, name: str) -> Experiment:
    """Returns the experiment. On a POST, raises a Problem if it has changed since the form was shown."""
    experiment = services.reports.experiment(name)
    if request.method == "POST" and experiment.etag != _seen():
        raise changed()
    return experiment


def show(name: str) -> ResponseReturnValue:
    return redirect(url_for("dashboard.views.experiment", name=name), 303)
