"""API keys, and the role that each one has."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from whicharm.problems import Problem

Role = Literal["admin", "viewer", "client"]
# `public` is not in Role because the service never generates a key for it.
AnyRole = Role | Literal["public"]


class Caller(NamedTuple):
    role: AnyRole
    fingerprint: str


@dataclass(frozen=True, repr=False)
class Keys:
    admin: tuple[str, ...]
    viewer: tuple[str, ...]
    client: tuple[str, ...]
    public: tuple[str, ...] = ()

    @cached_property
    def _callers(self) -> dict[str, Caller]:
        roles: tuple[AnyRole, ...] = ("public", "client", "viewer", "admin")
        digests = ((role, _digest(key)) for role in roles for key in getattr(self, role))
        return {digest: Caller(role, digest[:12]) for role, digest in digests}

    def role(self, authorization: str) -> AnyRole | None:
        caller = self._bearer(authorization)
        return caller and caller.role

    def caller(self, key: str) -> Caller | None:
        # Looked up by digest, so that timing reveals nothing about a key.
        return self._callers.get(_digest(key.strip()))

    def _bearer(self, authorization: str) -> Caller | None:
        scheme, _, key = authorization.partition(" ")
        return self.caller(key) if scheme.lower() == "bearer" else None

    def authorise(self, authorization: str, needed: Role, *also: AnyRole) -> Caller:
        caller = self._bearer(authorization)
        if caller is None:
            raise Problem(401, "unauthorized", "Send a valid key, as `Authorization: Bearer KEY`.")
        if caller.role not in (needed, "admin", *also):
            detail = f"This call needs the {needed} role; the key has the {caller.role} role."
            raise Problem(403, "forbidden", detail)
        return caller


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
