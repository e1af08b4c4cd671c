"""The pages that list, create and revoke named keys, through the same code as the admin API."""

from flask import Blueprint, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from whicharm.model.clock import to_datetime
from whicharm.model.named_keys import KeyDraft, NewKey
from whicharm.plain.labels import Caption
from whicharm.problems import Problem
from whicharm.web.dashboard import sessions
from whicharm.web.dashboard.fields import Field, errors_in, fields_of
from whicharm.web.services import Services

_LABELS = {
    "name": Caption("Name", "The person or service that will hold it. The log of changes shows this name."),
    "role": Caption(
        "Role", "A client chooses and rewards, a viewer reads, and an admin does all. Public is for browsers."
    ),
    "experiments": Caption(
        "Scope", "Optional. Names of experiments, one on each line. A * stands for any text, as in growth-*."
    ),
    "expires_at": Caption("Expires (UTC)", "Optional."),
}


def blueprint(services: Services) -> Blueprint:
    pages, keys = Blueprint("keys", __name__), services.keys
    pages.before_request(lambda: sessions.guard(services, "admin"))

    def create(fields: list[Field]) -> NewKey | None:
        """Returns None, and marks the fields at fault, if the form is refused."""
        body = {each.name: each.read() for each in fields}
        try:
            return None if errors_in(fields) else keys.create(body, g.caller)
        except Problem as problem:
            if (field := next((each for each in fields if each.name == problem.field), None)) is None:
                raise
            field.refuse(problem.detail.replace(f"`{field.name}`", "It"))
            return None

    @pages.route("/keys", methods=["GET", "POST"])
    def listing() -> ResponseReturnValue:
        # No name has a comma, and the pages and the command line list a scope with them.
        sent = request.form.to_dict()
        if "experiments" in sent:
            sent["experiments"] = sent["experiments"].replace(",", "\n")
        fields = fields_of(KeyDraft, KeyDraft(name="", role="viewer"), sent, labels=_LABELS)
        if request.method == "POST" and (new := create(fields)):
            return render_template("new_key.html", key=new)
        errors, now = errors_in(fields), to_datetime(keys.clock())
        page = render_template("keys.html", keys=keys.listing(), now=now, fields=fields, errors=errors)
        return page, 422 if errors else 200

    @pages.route("/keys/<key_name>/revoke", methods=["GET", "POST"])
    def revoke(key_name: str) -> ResponseReturnValue:
        if request.method != "POST":
            return render_template("revoke.html", key=keys.get(key_name))
        keys.revoke(key_name, g.caller)
        services.callers.refresh()
        return redirect(url_for(".listing"), 303)

    return pages
