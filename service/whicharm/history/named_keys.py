"""Stores the named keys, as digests."""

from collections.abc import Mapping

import msgspec
from sqlalchemy import delete, func, insert, select, update

from whicharm.history.database import Connection
from whicharm.history.tables import installation, named_keys
from whicharm.model.clock import to_datetime
from whicharm.model.named_keys import Keyring, ListedKey, StoredKey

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


def add(connection: Connection, key: StoredKey, now_ms: int) -> None:
    patterns = msgspec.json.encode(key.experiments).decode()
    row = msgspec.structs.asdict(key) | {"experiments": patterns, "created_at_ms": now_ms}
    connection.execute(insert(named_keys), row)
    # A version that goes by the clock is not given twice, even after a restore.
    raise_version(connection, now_ms)


def remove(connection: Connection, name: str, now_ms: int) -> None:
    connection.execute(delete(named_keys).filter_by(name=name))
    raise_version(connection, now_ms)


def note_uses(connection: Connection, times_ms: Mapping[str, int]) -> None:
    """Stores when the keys with these digests were used, unless a later use is stored."""
    for digest, at_ms in sorted(times_ms.items()):  # in one order, so that two workers cannot deadlock
        is_later = func.coalesce(named_keys.c.last_used_at_ms, 0) < at_ms
        own = update(named_keys).where(named_keys.c.digest == digest, is_later)
        connection.execute(own.values(last_used_at_ms=at_ms))
