"""Turns a call's arguments into the body that the service gets, and into its default decision."""

from collections.abc import Collection, Mapping
from typing import cast

from .messages import DEFAULT_ID, MAX_VALUE_CHARACTERS, ChooseRequest, Decision
from .sending import given, unsendable
from .transport import Json


def id_of(decision: Decision | str) -> str:
    # Not isinstance: where both distributions are installed, each has its own Decision.
    return cast(str, getattr(decision, "decision_id", decision))


def may_be_deferred(decision: Decision | str) -> bool:
    """Returns whether exposing it could make a trial. An id alone does not tell."""
    return getattr(decision, "reason", "deferred") == "deferred"


def expose_body(decision: Decision | str) -> Json:
    return {"decision_id": id_of(decision)}


def choose_body(request: ChooseRequest) -> Json:
    body = given({**request, "default": None, "default_payload": None})
    if body.get("defer") is False:
        del body["defer"]
    if isinstance(context := body.get("context"), Mapping):
        body["context"] = _readable(context)
    return body


def _readable(context: Mapping[str, object]) -> Json:
    """Returns a copy of the context with only its JSON-encodable scalars, and long strings shortened."""
    scalars = {
        name: _ends(value) if isinstance(value, str) else value
        for name, value in context.items()
        if isinstance(value, str) or not isinstance(value, Collection)
    }
    if unsendable(scalars) is None:
        return scalars
    # A value such as NaN is left out, so the service takes it as missing, as pandas would.
    return {name: value for name, value in scalars.items() if unsendable({name: value}) is None}


def _ends(text: str) -> str:
    """Returns a text without its middle, if it is long. The service reads only its start and its end."""
    most = MAX_VALUE_CHARACTERS
    return text if len(text) <= 2 * most else text[:most] + text[-most:]


def default_of(request: ChooseRequest) -> Decision | None:
    if (variant := request.get("default")) is None:
        return None
    payload = request.get("default_payload")
    return Decision(DEFAULT_ID, request.get("experiment", ""), variant, payload, None, "default", False)


def names_a_visitor(body: Json) -> bool:
    """Returns whether a /choose may be sent twice. Without an id, that could count a second trial."""
    return "user_id" in body or "anonymous_id" in body
