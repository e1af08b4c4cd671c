"""Builds the Lua scripts from the files in `scripts/`, and names the codes that they take and return.

A file is plain Lua with three additions, which are expanded when it is first used and so cost Redis nothing:

- `--include NAME` inserts another file, since Redis's Lua has no `require`.
- `local a, b = TEXT_ARGUMENTS` takes the next arguments, which the caller gives by these same names.
  `NUMBER_ARGUMENTS` are numbers, or nil for ''. `FLAG_ARGUMENTS` are true for 1.
  `for a, b in ITEMS do` loops over the remaining arguments, taking one for each name at each turn.
- `Group.NAME` is a constant from Python. `_CONSTANTS` lists the groups.
"""

import hashlib
import re
import struct
from collections.abc import Mapping
from enum import Enum, IntEnum, unique
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from whicharm.live import keys
from whicharm.model import events
from whicharm.model.events import Change, LinkStatus, RewardStatus, VisitStatus
from whicharm.model.ids import EVENT_HASH_BYTES, USER_HASH_BYTES
from whicharm.model.requests import CLOCK_ERROR_MS, JUST_BEFORE_MS, MAX_DEVICES, MAX_REWARDS
from whicharm.model.trial import LAYOUT, WITH_USER, layout_through


@unique
class Reply(bytes, Enum):
    """The first word of a script's reply."""

    OK = b"ok"
    CHANGED = b"changed"  # the caller's copy of the definition is out of date
    STALE = b"stale"  # something else that the caller has cached is out of date, and the new value follows
    UNRESOLVED = b"unresolved"  # there may be links that the caller has not followed
    UNANNOUNCED = b"unannounced"  # some shards may not expect links yet
    LOADING = b"loading"
    ABSENT = b"absent"
    DELETED = b"deleted"


@unique
class Had(IntEnum):
    """Which decision, if any, a user already had when `choose.lua` looked them up."""

    NOTHING = ord("n")
    TRIAL = ord("t")
    DEFERRED = ord("d")
    DEFERRED_NOW_EXPOSED = ord("x")


@unique
class ClaimState(IntEnum):
    """Where `confirm.lua` found a claim's event."""

    IN_STREAM = ord("e")
    IN_SQL = ord("s")
    GONE = ord("g")


class Script(NamedTuple):
    source: bytes
    digest: bytes
    argument_names: list[str]  # in the order in which Redis must get them


@cache
def script(name: str) -> Script:
    names: list[str] = []

    def take_arguments(line: re.Match[str]) -> str:
        first = len(names) + 1
        names.extend(line["names"].split(", "))
        values = (_CONVERSIONS[line["kind"]].format(place) for place in range(first, len(names) + 1))
        return f"local {line['names']} = {', '.join(values)}"

    def loop_over_items(line: re.Match[str]) -> str:
        fields = [f"ARGV[at + {offset}]" for offset, _ in enumerate(line["names"].split(", "))]
        loop = f"for at = {len(names) + 1}, #ARGV, {len(fields)} do"
        return f"{loop} local {line['names']} = {', '.join(fields)}"

    text = re.sub(r"local (?P<names>[\w, ]+) = (?P<kind>[A-Z]+)_ARGUMENTS", take_arguments, _read(name))
    text = re.sub(r"for (?P<names>[\w, ]+) in ITEMS do", loop_over_items, text)
    source = re.sub(r"\b([A-Z]\w+)\.([A-Z_]+)\b", lambda found: _CONSTANTS[found[1]][found[2]], text).encode()
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode(), names)


def _read(name: str) -> str:
    text = (files("whicharm.live") / "scripts" / f"{name}.lua").read_text("utf-8")
    return re.sub(r"(?m)^ *--include (\w+)$", lambda found: _read(found[1]), text)


def _string(value: bytes) -> str:
    return "'" + "".join(f"\\{byte:03}" for byte in value) + "'"


def _members(enum: type[Enum]) -> dict[str, str]:
    """Returns an enum's values as Lua string literals, by name. An integer becomes a one-byte string."""
    return {each.name: _string(bytes([each]) if isinstance(each, int) else each.value) for each in enum}


def _span(first: str, last: str) -> str:
    """Returns "start, end" for Lua's `string.sub`: an encoded assignment's fields `first` through `last`."""
    start = layout_through(first).size - struct.calcsize(f">{LAYOUT[first]}")
    return f"{start + 1}, {layout_through(last).size}"


_CONVERSIONS = {"TEXT": "ARGV[{}]", "NUMBER": "tonumber(ARGV[{}])", "FLAG": "ARGV[{}] == '1'"}
_ENUMS = Reply, Had, ClaimState, VisitStatus, RewardStatus, Change, LinkStatus, keys.Count, keys.Role
_CONSTANTS: dict[str, Mapping[str, str]] = {
    **{enum.__name__: _members(enum) for enum in _ENUMS},
    "Span": {
        **{field.upper(): _span(field, field) for field in LAYOUT},
        "CELL": _span("variant", "stratum"),
        "POSITION": _span("decided_at_ms", "nonce"),
        "TRIAL": _span("variant", "nonce"),
    },
    "Size": {
        "TRIAL": str(layout_through("nonce").size),
        "DEFERRED": str(layout_through("deferred").size),
        "USER_HASH": str(USER_HASH_BYTES),
        "EVENT_HASH": str(EVENT_HASH_BYTES),
    },
    "Number": {
        "CLOCK_ERROR_MS": str(CLOCK_ERROR_MS),
        "JUST_BEFORE_MS": str(JUST_BEFORE_MS),
        "MAX_DEVICES": str(MAX_DEVICES),
        "MAX_REWARDS": str(MAX_REWARDS),
        "WITH_USER": str(WITH_USER),
    },
    "Text": {
        "FORMAT": _string(keys.FORMAT.encode()),
        "MARKER": _string(events.encode(events.Marker())),
        "NEEDS_RECEIPT": _string(events.NEEDS_RECEIPT.encode()),
        "REWARD_COUNT_SUFFIX": _string(keys.REWARD_COUNT_SUFFIX),
    },
}
