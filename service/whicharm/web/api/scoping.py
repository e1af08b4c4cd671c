"""Holds a key's scope on Flask's routes. A route is closed to scoped keys unless it is known to be safe."""

from collections.abc import Callable
from typing import TypeVar

from flask import current_app, g, request

from whicharm.model.access import Caller, needs_no_scope

View = TypeVar("View", bound=Callable[..., object])

_OF_ONE_EXPERIMENT = "/experiments/<name>"


def keeps_to_scope(view: View) -> View:
    """Opens a route to scoped keys, whose view then has to apply `g.caller.scope` itself."""
    vars(view)["keeps_to_scope"] = True
    return view


def admit(caller: Caller) -> None:
    """Sets `g.caller`. Refuses a scoped key, unless the path names its experiment or the view is marked."""
    g.caller = caller
    assert request.url_rule and request.endpoint and request.view_args is not None
    if _OF_ONE_EXPERIMENT in request.url_rule.rule:
        caller.scope.require(request.view_args["name"])
    elif caller.scope.is_limited and "keeps_to_scope" not in vars(
        current_app.view_functions[request.endpoint]
    ):
        raise needs_no_scope("This")
