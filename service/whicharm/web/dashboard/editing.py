"""The pages and buttons that create or change an experiment, through the same code as the admin API.

A change fails if its page showed an older version of the experiment.
"""

from collections.abc import Callable
from typing import Any

from flask import Blueprint, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from whicharm.model.definition import define
from whicharm.model.experiment import Experiment
from whicharm.problems import Problem, changed
from whicharm.web.api.scoping import keeps_to_scope
from whicharm.web.dashboard import sessions
from whicharm.web.dashboard.definition_form import Body, DefinitionForm
from whicharm.web.dashboard.fields import errors_in, fields_of
from whicharm.web.dashboard.labels import LABELS
from whicharm.web.dashboard.review import GUESS_LABELS, Guesses, review
from whicharm.web.dashboard.standing import preselected, standings, switch_warnings
from whicharm.web.dashboard.words import moment
from whicharm.web.services import Services

_GET_AND_POST = ["GET", "POST"]
_Save = Callable[[Body], object]


def blueprint(services: Services) -> Blueprint:
    pages = Blueprint("editing", __name__)
    admin, reports = services.admin, services.reports
    pages.before_request(lambda: sessions.guard(services, "admin"))
    pages.context_processor(lambda: {"labels": LABELS})

    def add(body: Body, dry_run: bool = False) -> None:
        scope = g.caller.scope
        if not scope.has(body["name"]):
            detail = f"`name` must match {' or '.join(scope.patterns or ())}, which is your key's scope."
            raise Problem(422, "out_of_scope", detail, "name")
        if not admin.create(body, g.caller, dry_run)[1]:
            raise Problem(409, "name_taken", "That name is taken.", "name")

    @pages.route("/new", methods=_GET_AND_POST)
    @keeps_to_scope
    def create() -> ResponseReturnValue:
        form, notes = DefinitionForm(None, request.form), None
        guesses = fields_of(Guesses, None, request.form, "guess.", labels=GUESS_LABELS)
        if _is_submitted():
            body = form.check(lambda body: add(body, dry_run=True))
            guessed = {each.name: each.read() for each in guesses}
            if not form.errors and "start" in request.form and _saved(form, add, body):
                return _show(body["name"])
            if not form.errors and not errors_in(guesses):
                notes = review(define(body), Guesses(**guessed), reports.clock())
        errors = form.errors + errors_in(guesses)
        page = render_template("create.html", form=form, guesses=guesses, review=notes, errors=errors)
        return page, 422 if errors else 200

    def amend(name: str, template: str, only_adds: bool) -> ResponseReturnValue:
        def update(body: Body, dry_run: bool = False) -> None:
            _refuse_archiving_at_once(experiment, body.get("archive_after_seconds"), reports.clock())
            admin.update(name, body, g.caller, {experiment.etag}, dry_run)

        experiment = _as_seen(services, name)
        if experiment.definition.state == "archived" and only_adds:
            return _show(name)
        form = DefinitionForm(experiment.definition, request.form, only_adds)
        if _is_submitted():
            body = form.check(lambda body: update(body, dry_run=True))
            if not form.errors and _saved(form, update, body):
                return _show(name)
        return render_template(template, form=form, experiment=experiment), 422 if form.errors else 200

    @pages.route("/experiments/<name>/edit", methods=_GET_AND_POST)
    def edit(name: str) -> ResponseReturnValue:
        return amend(name, "edit.html", only_adds=False)

    @pages.route("/experiments/<name>/variants", methods=_GET_AND_POST)
    def add_variant(name: str) -> ResponseReturnValue:
        return amend(name, "add_variant.html", only_adds=True)

    def change(name: str, **patch: Any) -> ResponseReturnValue:
        return _show(admin.update(name, patch, g.caller, {_seen()}).name)

    def confirm(template: str, name: str) -> ResponseReturnValue:
        detail = reports.detail(name)
        if detail.experiment.definition.state == "archived":
            return _show(name)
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
        experiment = _as_seen(services, name)
        is_confirmed = "confirmed" in request.form
        if not is_confirmed and (warnings := switch_warnings(reports.detail(name), variant, enabled)):
            return render_template(
                "switch.html", experiment=experiment, variant=variant, enabled=enabled, warnings=warnings
            )
        return change(name, variants=[{"name": variant, "enabled": enabled}])

    @pages.post("/experiments/<name>/retire")
    def retire_variant(name: str) -> ResponseReturnValue:
        variant, experiment = request.form["variant"], _as_seen(services, name)
        if "confirmed" in request.form:
            return change(name, variants=[{"name": variant, "retired": True}])
        warnings = switch_warnings(reports.detail(name), variant, enabled=False)
        return render_template("retire.html", experiment=experiment, variant=variant, warnings=warnings)

    @pages.post("/experiments/<name>/run")
    def run(name: str) -> ResponseReturnValue:
        return change(name, state="running" if request.form["state"] == "running" else "paused")

    @pages.route("/experiments/<name>/conclude", methods=_GET_AND_POST)
    def conclude(name: str) -> ResponseReturnValue:
        if request.method == "POST":
            return change(name, state="concluded", winner=request.form["winner"])
        return confirm("conclude.html", name)

    @pages.route("/experiments/<name>/archive", methods=_GET_AND_POST)
    def archive(name: str) -> ResponseReturnValue:
        return change(name, state="archived") if request.method == "POST" else confirm("archive.html", name)

    @pages.route("/experiments/<name>/delete", methods=_GET_AND_POST)
    def delete(name: str) -> ResponseReturnValue:
        if request.method != "POST":
            experiment, report, *_ = reports.detail(name)
            return render_template("delete.html", experiment=experiment, report=report)
        admin.delete(name, g.caller, {_seen()})
        return redirect("/", 303)

    return pages


def _seen() -> str:
    return request.form.get("seen", "")


def _as_seen(services: Services, name: str) -> Experiment:
    """Returns the experiment. On a POST, raises a Problem if it has changed since the form was shown."""
    experiment = services.reports.experiment(name)
    if request.method == "POST" and experiment.etag != _seen():
        raise changed()
    return experiment


def _show(name: str) -> ResponseReturnValue:
    return redirect(url_for("dashboard.views.experiment", name=name), 303)


def _is_submitted() -> bool:
    """Returns whether the form was posted to be checked or saved, rather than to add a blank row."""
    return request.method == "POST" and "more" not in request.form


def _refuse_archiving_at_once(experiment: Experiment, after_seconds: int | None, now_ms: int) -> None:
    """Raises a Problem if the experiment concluded `after_seconds` or more ago, since archiving is final."""
    since_ms, is_concluded = experiment.state_since_ms, experiment.definition.state == "concluded"
    if is_concluded and after_seconds is not None and since_ms + 1000 * after_seconds <= now_ms:
        detail = f"That time has passed since it was concluded, on {moment(since_ms)}. Give a longer one."
        raise Problem(422, "invalid", detail, "archive_after_seconds")


def _saved(form: DefinitionForm, change: _Save, body: Body) -> bool:
    try:
        change(body)
    except Problem as problem:
        if problem.status not in (409, 422):
            raise
        form.refuse(problem)
    return not form.errors
