"""The pages and buttons that create or change an experiment, through the same code as the admin API.

A change fails if its page showed an older version of the experiment.
"""

from functools import partial
from typing import Any

from flask import Blueprint, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from whicharm.model.definition import define
from whicharm.model.experiment import Experiment
from whicharm.plain.labels import LABELS
from whicharm.plain.numbers import moment
from whicharm.problems import Problem, changed
from whicharm.reports.reader import LogQuery
from whicharm.web.api.scoping import keeps_to_scope
from whicharm.web.dashboard import sessions
from whicharm.web.dashboard.definition_form import DefinitionForm
from whicharm.web.dashboard.fields import errors_in, fields_of
from whicharm.web.dashboard.form_reading import Body, FormReading
from whicharm.web.dashboard.purposes import PURPOSES
from whicharm.web.dashboard.review import GUESS_LABELS, Guesses, review
from whicharm.web.dashboard.standing import preselected, standings, switch_warnings
from whicharm.web.services import Services

_GET_AND_POST = ["GET", "POST"]


def blueprint(services: Services) -> Blueprint:
    pages = Blueprint("editing", __name__)
    admin, reports = services.admin, services.reports
    pages.before_request(lambda: sessions.guard(services, "admin"))
    pages.context_processor(lambda: {"labels": LABELS})

    def add(body: Body, dry_run: bool = False) -> None:
        scope = g.caller.scope
        if not scope.has(define(body).name):
            detail = f"`name` must match {' or '.join(scope.patterns or ())}, which is your key's scope."
            raise Problem(422, "out_of_scope", detail, "name")
        if not admin.create(body, g.caller, dry_run)[1]:
            raise Problem(409, "name_taken", "That name is taken.", "name")

    @pages.get("/new")
    @keeps_to_scope
    def ask_purpose() -> str:
        return render_template("purposes.html", purposes=PURPOSES)

    @pages.route(f"/new/<any({', '.join(PURPOSES)}):purpose>", methods=_GET_AND_POST)
    @keeps_to_scope
    def create(purpose: str) -> ResponseReturnValue:
        form, notes = DefinitionForm(None, request.form or PURPOSES[purpose].texts), None
        guesses = fields_of(Guesses, None, request.form, "guess.", labels=GUESS_LABELS)
        if _is_submitted():
            reading = FormReading(form)
            reading.check(partial(add, dry_run=True))
            guessed = {each.name: each.read() for each in guesses}
            if "start" in request.form and reading.save(add):
                return _show(reading.body()["name"])
            if not form.errors and not errors_in(guesses):
                notes = review(define(reading.body()), Guesses(**guessed), reports.clock())
        errors = form.errors + errors_in(guesses)
        page = render_template(
            "create.html", purpose=PURPOSES[purpose], form=form, guesses=guesses, review=notes, errors=errors
        )
        return page, 422 if errors else 200

    def amend(name: str, template: str, only_adds: bool) -> ResponseReturnValue:
        def update(body: Body, dry_run: bool = False) -> None:
            _refuse_archiving_at_once(experiment, body.get("archive_after_seconds"), reports.clock())
            admin.update(name, body, g.caller, {experiment.etag}, dry_run)

        experiment = reports.experiment(name)
        if experiment.definition.state == "archived" and only_adds and request.method != "POST":
            return _show(name)
        form = DefinitionForm(experiment, request.form, only_adds)
        if request.method == "POST" and experiment.etag != _seen():
            if not form.fields and not form.rows:
                raise changed()
            missed = reports.log(LogQuery(name, limit=1), g.caller.scope).changes[0]
            return render_template(template, form=form, experiment=experiment, missed=missed), 412
        if _is_submitted():
            reading = FormReading(form)
            reading.check(partial(update, dry_run=True))
            if reading.save(update):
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
            advice=detail.advice,
            standings=standings(detail),
            preselected=preselected(detail),
            now_ms=reports.clock(),
        )

    @pages.route("/experiments/<name>/<any(enable, disable, retire):verb>", methods=_GET_AND_POST)
    def switch_variant(name: str, verb: str) -> ResponseReturnValue:
        experiment, variant = reports.experiment(name), request.values.get("variant", "")
        if variant not in experiment.variant_ids or experiment.definition.state == "archived":
            raise changed()
        if request.method == "POST":
            fields = {"retired": True} if verb == "retire" else {"enabled": verb == "enable"}
            return change(name, variants=[{"name": variant} | fields])
        warnings = switch_warnings(reports.detail(name), variant, enabled=verb == "enable")
        return render_template(
            "switch.html", experiment=experiment, variant=variant, verb=verb, warnings=warnings
        )

    @pages.route("/experiments/<name>/run", methods=_GET_AND_POST)
    def run(name: str) -> ResponseReturnValue:
        if request.method == "POST":
            return change(name, state="running" if request.form["state"] == "running" else "paused")
        return confirm("run_again.html", name)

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


def _show(name: str) -> ResponseReturnValue:
    return redirect(url_for("dashboard.views.experiment", name=name), 303)


def _is_submitted() -> bool:
    """Returns whether the form was posted to be checked or saved, rather than to add a blank row."""
    return request.method == "POST" and "more" not in request.form


def _refuse_archiving_at_once(experiment: Experiment, after_seconds: int | None, now_ms: int) -> None:
    """Raises a Problem if the experiment concluded `after_seconds` or more ago, since archiving is final."""
    since_ms, is_concluded = experiment.state_since_ms, experiment.definition.state == "concluded"
    if is_concluded and after_seconds is not None and since_ms + 1000 * after_seconds <= now_ms:
        detail = f"That time has passed since it ended, on {moment(since_ms)}. Give a longer one."
        raise Problem(422, "invalid", detail, "archive_after_seconds")
