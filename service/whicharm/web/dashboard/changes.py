"""Turns an entry of the log into a sentence, with each value exactly as it was and as it became."""

from collections.abc import Iterator

import msgspec
from msgspec import Raw

from whicharm.history.changes import Change
from whicharm.plain.labels import STATES
from whicharm.web.dashboard.values import DEFAULTS, Fields, exact_moment, label, stated, value

_NEW_STATES = {"running": "Set running", "paused": "Paused", "concluded": "Ended", "archived": "Archived"}
_read, _read_items = msgspec.json.decode, msgspec.json.Decoder(list[Fields]).decode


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
    return f"the {role} key “{name}”, for {reach}" + (f", until {exact_moment(expiry)}" if expiry else "")


def _updates(before: Fields, after: Fields) -> Iterator[str]:
    if "state" in after:
        winner, was_winner = (_read(each.get("winner", b"null")) for each in (after, before))
        was = f"{STATES[_read(before['state'])]}{f' on “{was_winner}”' if was_winner else ''}"
        yield f"{_NEW_STATES[_read(after['state'])]}{f' on “{winner}”' if winner else ''} (was {was})"
    for field, text in after.items():
        if field in DEFAULTS:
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
        yield ", ".join([f"Added {name}", *stated(listed, after)])
    else:
        for field, text in after.items():
            if text != before.get(field, text):
                switched = f"{'Enabled' if text == Raw(b'true') else 'Disabled'} {name}"
                yield switched if field == "enabled" else _setting(field, before[field], text, f" of {name}")


def _setting(field: str, before: Raw | None, after: Raw, whose: str = "") -> str:
    name, now = f"“{label(field)}”{whose}", value(field, after)
    if field != "payload" and isinstance(_read(after), bool):
        return f"{name} turned {now}"
    was = "" if before is None else f" (was {value(field, before)})"
    return f"{name} {'changed, to' if field == 'overrides' else 'set to'} {now}{was}"
