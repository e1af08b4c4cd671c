"""The pages that create and edit an experiment. They go through the same code as the admin API."""

from collections.abc import Callable

from flask import Blueprint, g, render_template, request
from flask.typing import ResponseReturnValue

from whicharm.model.definition import define
from whicharm.model.experiment import Experiment
from whicharm.problems import Problem
from whicharm.web.dashboard import sessions
from whicharm.web.dashboard.actions import GET_AND_POST, as_seen, show
from whicharm.web.dashboard.definition_form import Body, DefinitionForm
from whicharm.web.dashboard.fields import errors_in, fields_of
from whicharm.web.dashboard.labels import LABELS
from whicharm.web.dashboard.review import GUESS_LABELS, Guesses, review
from whicharm.web.dashboard.words import moment
from whicharm.web.services import Services

# Saves a body in the name of a key's fingerprint. Given None for the key, it is a dry run.
_Save = Callable[[Body, str | None], object]


def blueprint(services: Services) -> Blueprint:
    pages, admin, clock = Blueprint("editing", __name__), services.admin, services.reports.clock
    pages.before_request(lambda: sessions.guard(services, "admin"))
    pages.context_processor(lambda: {"labels": LABELS})

    def add(body: Body, key_fingerprint: str | None) -> None:
        if not admin.create(body, key_fingerprint)[1]:
            raise Problem(409, "name_taken", "That name is taken.", "name")

    @pages.route("/new", methods=GET_AND_POST)
    def create() -> ResponseReturnValue:
        form, notes = DefinitionForm(None, request.form), None
        guesses = fields_of(Guesses, None, request.form, "guess.", labels=GUESS_LABELS)
        if _is_submitted():
            body = form.check(lambda body: add(body, None))
            guessed = {each.name: each.read() for each in guesses}
            if not form.errors and "start" in request.form and _saved(form, add, body):
                return show(body["name"])
            if not form.errors and not errors_in(guesses):
                notes = review(define(body), Guesses(**guessed), clock())
        errors = form.errors + errors_in(guesses)
        page = render_template("create.html", form=form, guesses=guesses, review=notes, errors=errors)
        return page, 422 if errors else 200

    def amend(name: str, template: str, only_adds: bool) -> ResponseReturnValue:
        def update(body: Body, key_fingerprint: str | None) -> None:
            _refuse_archiving_at_once(experiment, body.get("archive_after_seconds"), clock())
            admin.update(name, body, key_fingerprint, {experiment.etag})

        experiment = as_seen(services, name)
        if experiment.definition.state == "archived":
            return show(name)
        form = DefinitionForm(experiment.definition, request.form, only_adds)
        if _is_submitted():
            body = form.check(lambda body: update(body, None))
            if not form.errors and _saved(form, update, body):
                return show(name)
        return render_template(template, form=form, experiment=experiment), 422 if form.errors else 200

    @pages.route("/experiments/<name>/edit", methods=GET_AND_POST)
    def edit(name: str) -> ResponseReturnValue:
        return amend(name, "edit.html", only_adds=False)

    @pages.route("/experiments/<name>/variants", methods=GET_AND_POST)
    def add_variant(name: str) -> ResponseReturnValue:
        return amend(name, "add_variant.html", only_adds=True)

    return pages


def _is_submitted() -> bool:
    """Returns whether the form was sent to be checked or saved, and not just to get one more row."""
    return request.method == "POST" and "more" not in request.form


def _refuse_archiving_at_once(experiment: Experiment, after_seconds: int | None, now_ms: int) -> None:
    """Raises a Problem if the new `archive_after_seconds` has already passed, since archiving is final."""
    since_ms, is_concluded = experiment.state_since_ms, experiment.definition.state == "concluded"
    if is_concluded and after_seconds is not None and since_ms + 1000 * after_seconds <= now_ms:
        detail = f"That time has passed since it was concluded, on {moment(since_ms)}. Give a longer one."
        raise Problem(422, "invalid", detail, "archive_after_seconds")


def _saved(form: DefinitionForm, change: _Save, body: Body) -> bool:
    try:
        change(body, g.caller.fingerprint)
    except Problem as problem:
        if problem.status not in (409, 422):
            raise
        form.refuse(problem)
    return not form.errors
