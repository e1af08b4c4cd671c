"""Stores the named keys, as digests, and logs each change to them."""

from collections.abc import Mapping

import msgspec
from sqlalchemy import delete, func, insert, select, update

from whicharm.history import changes
from whicharm.history.changes import Author
from whicharm.history.database import Connection
from whicharm.history.tables import installation, named_keys
from whicharm.model.clock import to_datetime
from whicharm.model.named_keys import KeyDraft, Keyring, ListedKey, StoredKey

_VERSION = select(installation.c.keyring_version)
_read_patterns = msgspec.json.Decoder[tuple[str, ...] | None](tuple[str, ...] | None).decode


def version(connection: Connection) -> int:
    number: int = connection.execute(_VERSION).scalar_one()
    return number


def lock(connection: Connection) -> None:
    """Locks the keys until the transaction ends."""
    connection.execute(_VERSION.with_for_update())


def raise_version(connection: Connection, at_least: int) -> None:
    connection.execute(update(installation).values(keyring_version=max(version(connection) + 1, at_least)))


def keyring(connection: Connection) -> Keyring:
    keys = (
        StoredKey(
            row.name,
            row.role,
            _read_patterns(row.experiments),
            row.expires_at_ms,
            row.digest,
            row.cookie_digest,
        )
        for row in connection.execute(select(named_keys)).all()
    )
    return Keyring(version(connection), tuple(keys))


def listing(connection: Connection) -> dict[str, ListedKey]:
    """Returns the keys by name, in the names' order."""
    return {
        row.name: ListedKey(
            row.name,
            row.role,
            _read_patterns(row.experiments),
            row.expires_at_ms and to_datetime(row.expires_at_ms),
            to_datetime(row.created_at_ms),
            row.last_used_at_ms and to_datetime(row.last_used_at_ms),
        )
        for row in sorted(
            connection.execute(select(named_keys)), key=lambda row: (row.name.lower(), row.name)
        )
    }


def add(connection: Connection, key: StoredKey, now_ms: int, author: Author) -> None:
    patterns = msgspec.json.encode(key.experiments).decode()
    row = msgspec.structs.asdict(key) | {"experiments": patterns, "created_at_ms": now_ms}
    connection.execute(insert(named_keys), row)
    changes.log(connection, "key_created", now_ms, author, after=_settings(key))
    # A version that goes by the clock is not given twice, even after a restore.
    raise_version(connection, now_ms)


def remove(connection: Connection, key: StoredKey, now_ms: int, author: Author) -> None:
    connection.execute(delete(named_keys).filter_by(name=key.name))
    changes.log(connection, "key_revoked", now_ms, author, before=_settings(key))
    raise_version(connection, now_ms)


def _settings(key: StoredKey) -> dict[str, object]:
    expires_at = None if key.expires_at_ms is None else to_datetime(key.expires_at_ms)
    return msgspec.structs.asdict(KeyDraft(key.name, key.role, key.experiments, expires_at))


def note_uses(connection: Connection, times_ms: Mapping[str, int]) -> None:
    """Stores when the keys with these digests were used, unless a later use is stored."""
    for digest, at_ms in sorted(times_ms.items()):  # in one order, so that two workers cannot deadlock
        is_later = func.coalesce(named_keys.c.last_used_at_ms, 0) < at_ms
        own = update(named_keys).where(named_keys.c.digest == digest, is_later)
        connection.execute(own.values(last_used_at_ms=at_ms))
