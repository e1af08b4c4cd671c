"""Who is calling: a key's role, and the experiments that it reaches."""

import fnmatch
import re
from functools import lru_cache
from typing import Literal, NamedTuple

from whicharm.problems import Problem

Role = Literal["admin", "viewer", "client"]
# `public` is not in Role because `serve` never generates a key for it.
AnyRole = Literal["client", "viewer", "admin", "public"]


class Scope:
    """The experiments whose names match one of the patterns, in which `*` stands for any text.

    Without patterns it is no limit, and also reaches what belongs to no experiment, such as keys and links.
    """

    def __init__(self, patterns: tuple[str, ...] | None) -> None:
        self.patterns = patterns
        self.is_limited = patterns is not None
        self._match = re.compile("|".join(map(fnmatch.translate, patterns or ()))).fullmatch

    def has(self, name: str) -> bool:
        return not self.is_limited or self._match(name) is not None

    def require(self, name: str, field: str = "experiment") -> None:
        """Raises a 403 for a name outside the scope, alike whether or not an experiment has that name."""
        if not self.has(name):
            detail = f"{name!r} is outside this key's scope. Check the name, or use another key."
            raise Problem(403, "out_of_scope", detail, field)


@lru_cache(maxsize=2048)
def scope_of(patterns: tuple[str, ...] | None) -> Scope:
    """Returns one object for equal patterns, so that their keys' requests can share a script call."""
    return EVERYTHING if patterns is None else Scope(patterns)


EVERYTHING = Scope(None)


def needs_no_scope(what: str, field: str | None = None) -> Problem:
    detail = f"{what} reaches beyond single experiments, so it needs a key with no scope."
    return Problem(403, "out_of_scope", detail, field)


class Caller(NamedTuple):
    name: str  # for the log. That of an unnamed key has spaces, so no named key can have it
    role: AnyRole
    digest: str  # of its key
    scope: Scope = EVERYTHING
    expires_at_ms: int | None = None
    is_named: bool = False

    @property
    def fingerprint(self) -> str:
        return self.digest[:12]

    @property
    def manages_keys(self) -> bool:
        return self.role == "admin" and not self.scope.is_limited

    @property
    def may_link(self) -> bool:
        """A link holds in every experiment. With a public key, a visitor could take over another's trial."""
        return self.role != "public" and not self.scope.is_limited
