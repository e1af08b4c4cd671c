"""Finds a file's columns by the headers that people give them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from whicharm.offline.files.names import listed, plainly
from whicharm.problems import bad_file

# For each column, lists of accepted headers, best first. A list is tried only if no earlier one matches.
AcceptedHeaders = Mapping[str, Sequence[Sequence[str]]]

VARIANT = (
    *("group", "variation", "version", "treatment", "arm", "bucket", "condition", "ad", "ad name"),
    *("variant name", "variant id", "variation name", "variation id", "test group", "ab group"),
    *("experiment group", "experimental group", "treatment group"),
)
TRIALS = ("visitors", "users", "impressions", "sessions", "visits", "views", "sent", "exposures", "n")
SUCCESSES = ("conversions", "clicks", "purchases", "orders", "signups", "converted")
REWARD = (
    *("conversion", "convert", "click", "clicked", "success", "purchase", "purchased", "bought"),
    *("signed up", "outcome", "revenue", "amount", "value", "successes", *SUCCESSES),
)
EXPERIMENT = (["experiment"], ["experiment name"], ["experiment id"], ["test name"], ["test id"])
# In an export, a feature's header is this prefix and the feature's name.
FEATURE = "context:"
# The columns that a command has an option to name.
_OPTIONS = ("variant", "trials", "successes", "reward", "probability", "user", "mean", "sd")


@dataclass(frozen=True)
class Wanted:
    """The columns to look for in a file, and the headers that each may have."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    headers: AcceptedHeaders = field(default_factory=dict)  # an unlisted column goes by its own name

    def named_in(self, cells: Sequence[str]) -> int:
        """Counts the cells that name a required column, to judge whether this row is the header."""
        return len({found[0] for name in self.required if (found := matches(self.headers, name, cells))})

    def places(self, path: Path | str, header: Sequence[str]) -> dict[str, int]:
        """Returns the position of each wanted column found. Refuses a file that lacks a required one."""
        places: dict[str, int] = {}
        missing = []
        for name in (*self.required, *self.optional):
            found = matches(self.headers, name, header)
            if len({key(header[place]) for place in found}) > 1:
                both = " and ".join(repr(header[place]) for place in found)
                raise bad_file(path, f"{both} could each be the {name}. Choose with --{name}-column.")
            if len(found) > 1:
                raise bad_file(path, f"more than one column is named `{header[found[0]].strip()}`.")
            if found and (name in self.required or found[0] not in places.values()):
                places[name] = found[0]
            elif name in self.required:
                missing.append(name)
        if missing:
            usual = (self.headers.get(name, [[name]])[0][0] for name in missing)
            names = " or ".join(f"`{each.removeprefix(FEATURE)}`" for each in usual)
            hint = f" Name it with --{missing[0]}-column." if missing[0] in _OPTIONS else ""
            if missing[0] == "probability":
                hint += " If the log has none, give --probability even, or a number."
            raise bad_file(path, f"no column is named {names}. The header has {listed(header)}.{hint}")
        if len(set(places.values())) < len(places):
            raise bad_file(path, f"one column cannot be two of {', '.join(self.required)}.")
        return places


def matches(accepted: AcceptedHeaders, name: str, header: Sequence[str]) -> list[int]:
    """Returns the positions in `header` that could be column `name`. Only the best-ranked matches count."""
    keys = list(map(key, header))
    for rank in accepted.get(name, [[name]]):
        wanted = set(map(key, rank))
        if places := [place for place, found in enumerate(keys) if found in wanted]:
            return places
    return []


@lru_cache(4096)
def key(header: str) -> str:
    """Normalises a header for comparison, ignoring case, spaces, hyphens, underscores and Unicode form."""
    return re.sub(r"[\s_\"\ufeff\u200b-]+", "", plainly(header)).casefold()


def with_options(headers: AcceptedHeaders, named: Mapping[str, str]) -> AcceptedHeaders:
    """Returns `headers`, overridden by `named`: the header that the user's options give for each column.

    Naming an export's `reward:revenue` also selects that metric's `matured`, `value` and `events`.
    """
    chosen = {name: [[header]] for name, header in named.items()}
    if metric := re.fullmatch(r"(reward|value)(:.+)", named.get("reward", "")):
        chosen |= {name: [[name + metric[2]]] for name in ("matured", "value", "events")}
    elif "reward" in named:
        chosen["value"] = []
        if key(named["reward"]) not in ("reward", "value"):
            chosen["events"] = []
    return {**headers, **chosen}
