"""Named keys: what the API takes and shows of one, and the digests that are kept in its place."""

import hashlib
import hmac
import secrets
from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from whicharm.model import validation
from whicharm.model.access import AnyRole
from whicharm.model.validation import means

MAX_KEYS = 1000
MAX_PATTERNS = 100
PREFIX = "whicharm-"

_Name = Annotated[str, Meta(pattern=validation.NAME), means("Whose it is. The log of changes gives it.")]
_Role = Annotated[AnyRole, means("What it may do.")]
_Pattern = Annotated[str, Meta(pattern=validation.NAME_PATTERN)]
_Patterns = Annotated[
    Annotated[tuple[_Pattern, ...], Meta(min_length=1, max_length=MAX_PATTERNS)] | None,
    means("Its scope: names in which `*` stands for any text, such as `growth-*`. Null for no limit."),
]
_Expiry = Annotated[Annotated[datetime, Meta(tz=True)] | None, means("When it stops working, if ever.")]


class KeyDraft(Struct, forbid_unknown_fields=True):
    name: _Name
    role: _Role
    experiments: _Patterns = None
    expires_at: _Expiry = None


class ListedKey(Struct):
    name: _Name
    role: _Role
    experiments: _Patterns
    expires_at: _Expiry
    created_at: datetime
    last_used_at: Annotated[datetime | None, means("Null if it has not been used. It can lag by a minute.")]


class NewKey(ListedKey):
    key: Annotated[str, means("The secret. It is shown only here.")]


class StoredKey(Struct, frozen=True):
    """All that a worker needs to check a key."""

    name: str
    role: AnyRole
    experiments: tuple[str, ...] | None
    expires_at_ms: int | None
    digest: str
    cookie_digest: str  # of its `cookie_proof`


class Keyring(Struct, frozen=True):
    """Every named key, as of one change. Of two keyrings, the one with the higher version holds."""

    version: int = 0
    keys: tuple[StoredKey, ...] = ()


def new_secret(role: AnyRole) -> str:
    return f"{PREFIX}{role}-{secrets.token_hex(20)}"


def digest_of(secret: str) -> str:
    """A plain hash will do, since a key is random and not a password."""
    return hashlib.sha256(secret.encode()).hexdigest()


def cookie_proof(key: str) -> str:
    """Returns what stands for `key` in the dashboard's cookie.

    It must not follow from the key's digest, which is in SQL, or whoever reads SQL could forge a cookie.
    """
    return hmac.new(key.encode(), b"dashboard", "sha256").hexdigest()
