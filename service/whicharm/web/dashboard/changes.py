"""Turns an entry of the log into a sentence, with each value exactly as it was and as it became."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Raw

from whicharm.history.changes import Change
from whicharm.model.audience import Condition
from whicharm.model.definition import MetricDraft, Variant
from whicharm.web.dashboard.fields import SHARES, show_duration, show_share
from whicharm.web.dashboard.labels import OPTIONS
from whicharm.web.dashboard.rule_lines import show_audience
from whicharm.web.dashboard.words import as_json, moment

Fields = dict[str, Raw]

_STATES = {"running": "Set running", "paused": "Paused", "concluded": "Concluded", "archived": "Archived"}
_read, _read_items = msgspec.json.decode, msgspec.json.Decoder(list[Fields]).decode
# What goes without saying of a new variant or metric.
_DEFAULTS = {
    listed: msgspec.json.decode(as_json(blank), type=Fields)
    for listed, blank in (("variants", Variant("")), ("metrics", MetricDraft(name="", missing_reward=0.0)))
}


def described(change: Change) -> str:
    match change.action:
        case "created":
            return f"Created with {len(_read_items(change.after['variants'])):,} variants"
        case "updated":
            return "; ".join(_updates(change.before, change.after))
        case "deleted":
            return "Deleted"
        case "key_created":
            return f"Created {_key(change.after)}"
        case "key_revoked":
            return f"Revoked {_key(change.before)}"
        case "user_erased":
            return "Erased a user"


def _key(fields: Fields) -> str:
    name, role, patterns, expiry = (
        _read(fields[each]) for each in ("name", "role", "experiments", "expires_at")
    )
    reach = ", ".join(patterns) if patterns else "every experiment"
    return f"the {role} key “{name}”, for {reach}" + (f", until {_moment(expiry)}" if expiry else "")


def _updates(before: Fields, after: Fields) -> Iterator[str]:
    if "state" in after:
        winner, was_winner = (_read(each.get("winner", b"null")) for each in (after, before))
        was = f"{_read(before['state'])}{f' on “{was_winner}”' if was_winner else ''}"
        yield f"{_STATES[_read(after['state'])]}{f' on “{winner}”' if winner else ''} (was {was})"
    for field, text in after.items():
        if field in _DEFAULTS:
            known = {_read(item["name"]): item for item in _read_items(before.get(field, b"[]"))}
            for item in _read_items(text):
                yield from _item_updates(field, known.get(_read(item["name"])), item)
        elif "state" not in after or field not in ("state", "winner"):
            yield _setting(field, before.get(field), text)


def _item_updates(listed: str, before: Fields | None, after: Fields) -> Iterator[str]:
    """Describes the change to one of the `variants` or `metrics`."""
    name = f"{'the metric ' * (listed == 'metrics')}“{_read(after['name'])}”"
    if after.get("retired") == Raw(b"true"):
        yield f"Retired {name}"
    elif before is None:
        stated = (
            f", {_label(field).lower()} {_value(field, text)}"
            for field, text in after.items()
            if field not in ("name", "follows_window") and text != _DEFAULTS[listed].get(field)
        )
        yield f"Added {name}{''.join(stated)}"
    else:
        for field, text in after.items():
            if text != before.get(field, text):
                switched = f"{'Enabled' if text == Raw(b'true') else 'Disabled'} {name}"
                yield switched if field == "enabled" else _setting(field, before[field], text, f" of {name}")


def _setting(field: str, before: Raw | None, after: Raw, whose: str = "") -> str:
    name, value = _label(field) + whose, _value(field, after)
    if field != "payload" and isinstance(_read(after), bool):
        return f"{name} turned {value}"
    was = "" if before is None else f" (was {_value(field, before)})"
    return f"{name} {'changed, to' if field == 'overrides' else 'set to'} {value}{was}"


def _label(field: str) -> str:
    return "End" if field == "ends_at" else field.removesuffix("_seconds").replace("_", " ").capitalize()


def _value(field: str, text: Raw) -> str:
    # A payload is not parsed, which could round its numbers.
    return bytes(text).decode() if field == "payload" else _in_words(field, _read(text))


def _in_words(field: str, value: Any) -> str:
    if field == "audience":
        return show_audience(msgspec.convert(value, list[Condition])).replace("\n", " and ") or "everyone"
    if value in (None, "", []):
        return "none"
    if field == "policy":
        parameters = (f"{key} {own}" for key, own in value.items() if key != "name" and own is not None)
        return ", ".join([f"“{OPTIONS.get(value['name'], value['name'])}”", *parameters])
    if field == "overrides":
        return f"{value:,} in all"
    if field == "ends_at":
        return _moment(value)
    if field == "reward_range":
        return " to ".join(_in_words("", each) for each in value)
    match value:
        case bool():
            return "on" if value else "off"
        case str():
            return f"“{value}”"
        case list():
            return ", ".join(_in_words("", each) for each in value)
        case dict():
            return ", ".join(f"{key} {_in_words(key, own)}" for key, own in value.items())
    if field.endswith("_seconds"):
        return show_duration(value)
    return show_share(value) if field in SHARES else repr(value).removesuffix(".0")


def _moment(text: str) -> str:
    time = datetime.fromisoformat(text).astimezone(UTC)
    return f"{time.replace(tzinfo=None)} UTC" if time.second or time.microsecond else moment(time)
