"""The log of changes, as people read it."""

from datetime import datetime
from typing import Any

from whicharm.history.experiments import Change
from whicharm.model.clock import in_words
from whicharm.web.dashboard.words import as_json, moment, percent

_STATES = {"running": "Set running", "paused": "Paused", "concluded": "Concluded", "archived": "Archived"}


def latest_first(changes: list[Change]) -> list[tuple[Change, str]]:
    """The log holds a variant as it became, so only the entries before tell what was done to it."""
    variants: dict[str, dict[str, Any]] = {}
    told = []
    for change in changes:
        told.append((change, _sentence(change, variants)))
        variants |= {each["name"]: each for each in change.fields.get("variants", ())}
    return told[::-1]


def _sentence(change: Change, before: dict[str, dict[str, Any]]) -> str:
    fields = dict(change.fields)
    if change.action == "created":
        return f"Created with {len(fields['variants']):,} variants"
    state, winner = _STATES.get(fields.pop("state", "")), fields.pop("winner", None)
    parts = [f"{state or 'Concluded'} on “{winner}”"] if winner else [state] if state else []
    parts += [
        f"{_done_to(each, before.get(each['name']))} “{each['name']}”" for each in fields.pop("variants", ())
    ]
    return "; ".join(parts + [_setting(field, value) for field, value in fields.items()])


def _done_to(variant: dict[str, Any], before: dict[str, Any] | None) -> str:
    if before is None:
        return "Added"
    if variant["enabled"] != before["enabled"]:
        return "Enabled" if variant["enabled"] else "Disabled"
    return "Edited"


def _setting(field: str, value: Any) -> str:
    name = field.removesuffix("_seconds").replace("_", " ").capitalize()
    if value is None:
        return f"{name} cleared"
    if isinstance(value, bool):
        return f"{name} turned {'on' if value else 'off'}"
    if field.endswith("_seconds"):
        return f"{name} set to {in_words(value)}"
    if field in ("traffic", "min_share"):
        return f"{name} set to {percent(value)}"
    if field == "ends_at":
        return f"End set to {moment(datetime.fromisoformat(value))}"
    return f"{name} set to {as_json(value)}"
