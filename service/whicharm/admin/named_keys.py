"""Creates, lists and revokes named keys. Each change is in SQL, then Redis, before its call returns."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

from msgspec.structs import asdict

from whicharm.history import named_keys
from whicharm.history.changes import Author
from whicharm.history.database import OUTAGES, Database
from whicharm.live.store import Unavailable
from whicharm.model import validation
from whicharm.model.access import Caller
from whicharm.model.clock import Clock, to_ms
from whicharm.model.named_keys import (
    MAX_KEYS,
    KeyDraft,
    ListedKey,
    NewKey,
    StoredKey,
    cookie_proof,
    digest_of,
    new_secret,
)
from whicharm.problems import Problem, invalid
from whicharm.writer.keyring import KeyringPublisher

Key = TypeVar("Key", ListedKey, StoredKey)

# With its offset, a time in the year 9999 can lie past the last that can be given in UTC.
_LAST_MS = to_ms(datetime.max.replace(tzinfo=UTC))


@dataclass
class KeyAdmin:
    database: Database
    publisher: KeyringPublisher
    clock: Clock

    def create(self, body: Any, caller: Caller) -> NewKey:
        draft, now_ms = validation.convert(body, KeyDraft), self.clock()
        expires_at_ms = None if draft.expires_at is None else min(to_ms(draft.expires_at), _LAST_MS)
        if expires_at_ms is not None and expires_at_ms <= now_ms:
            raise invalid("expires_at", "is in the past.")
        secret = new_secret(draft.role)
        digests = digest_of(secret), digest_of(cookie_proof(secret))
        with self.database.writing() as connection:
            named_keys.lock(connection)
            if draft.name in (known := named_keys.listing(connection)):
                detail = f"A key is named {draft.name!r} already. Revoke it, or pick another name."
                raise Problem(409, "name_taken", detail, "name")
            if len(known) >= MAX_KEYS:
                detail = f"There can be at most {MAX_KEYS:,} named keys. Revoke some that are not in use."
                raise Problem(409, "too_many_keys", detail)
            stored = StoredKey(draft.name, draft.role, draft.experiments, expires_at_ms, *digests)
            named_keys.add(connection, stored, now_ms, Author(caller))
            key = named_keys.listing(connection)[draft.name]
        self._publish()
        return NewKey(**asdict(key), key=secret)

    def listing(self) -> list[ListedKey]:
        with self.database.reading() as connection:
            return list(named_keys.listing(connection).values())

    def get(self, name: str) -> ListedKey:
        with self.database.reading() as connection:
            return _named(name, named_keys.listing(connection))

    def revoke(self, name: str, caller: Caller) -> None:
        with self.database.writing() as connection:
            named_keys.lock(connection)
            key = _named(name, {each.name: each for each in named_keys.keyring(connection).keys})
            named_keys.remove(connection, key, self.clock(), Author(caller))
        with suppress(Unavailable):
            self.publisher.in_redis.note_revoked(key.digest)
        self._publish()

    def _publish(self) -> None:
        # The change holds all the same: workers read SQL too, and the writer mends Redis's copy.
        with suppress(Unavailable, *OUTAGES):
            self.publisher.publish()


def _named(name: str, keys: dict[str, Key]) -> Key:
    if name not in keys:
        others = "One from the environment or the data folder is removed there."
        raise Problem(404, "unknown_key", f"No key is named {name!r}. {others}", "name")
    return keys[name]
