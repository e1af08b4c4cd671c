"""Finds the caller behind a key or a cookie, in memory."""

import threading
from contextlib import suppress
from typing import NamedTuple, get_args

from whicharm.history import named_keys
from whicharm.history.database import Database, DatabaseError
from whicharm.history.definition_cache import SqlDefinitionCache
from whicharm.live.keyring import RedisKeyring
from whicharm.live.store import Unavailable
from whicharm.model.access import AnyRole, Caller, Role, scope_of
from whicharm.model.clock import Clock
from whicharm.model.named_keys import PREFIX, Keyring, cookie_proof, digest_of
from whicharm.problems import Problem, unavailable
from whicharm.web.auth import Keys

# A worker stores a key's last use at most this often.
_NOTING_MS = 60_000


class _Known(NamedTuple):
    """Callers are looked up by digest, so that timing reveals nothing about a key."""

    version: int
    by_key: dict[str, Caller]
    by_cookie: dict[str, Caller]


class Callers:
    """A worker's unnamed keys, and the latest keyring that it has seen in either SQL or Redis."""

    def __init__(
        self, unnamed: Keys, database: Database, sql: SqlDefinitionCache, in_redis: RedisKeyring, clock: Clock
    ) -> None:
        self._database, self._sql, self._in_redis, self._clock = database, sql, in_redis, clock
        # Each caller, after its cookie's digest.
        self._unnamed = [
            (digest_of(cookie_proof(key)), Caller(f"{role} key {digest_of(key)[:12]}", role, digest_of(key)))
            for role in get_args(AnyRole)
            for key in getattr(unnamed, role)
        ]
        self._known = self._index(Keyring())
        self._revoked: set[str] = set()  # the digests that this worker has seen leave the keyring
        self._lock = threading.Lock()
        # By digest: each key's last use, and the last use that SQL has been told of, with when it was told.
        self._used_ms: dict[str, int] = {}
        self._noted_ms: dict[str, tuple[int, int]] = {}

    def refresh(self) -> None:
        """Takes a newer keyring from the copy of SQL, or from Redis. It never waits for SQL."""
        self._take(self._sql.keyring)
        with suppress(Unavailable):
            if self._in_redis.version() > self._known.version:
                self._take(self._in_redis.read())

    def with_key(self, key: str) -> Caller | None:
        """Returns the key's caller, if it is known and has not expired."""
        digest = digest_of(key := key.strip())
        if digest not in self._known.by_key and digest not in self._revoked and key.startswith(PREFIX):
            self.refresh()  # another worker may have made it a moment ago
        caller = self._known.by_key.get(digest)
        return caller if caller and self.holds(caller) else None

    def with_cookie(self, proof: str) -> Caller | None:
        """Returns the admin or viewer whose `cookie_proof` this is."""
        if proof and digest_of(proof) not in self._known.by_cookie:
            self.refresh()
        caller = self._known.by_cookie.get(digest_of(proof))
        return caller if caller and caller.role in ("admin", "viewer") and self.holds(caller) else None

    def holds(self, caller: Caller) -> bool:
        """Returns whether a caller's key has been neither revoked nor outlived. If so, it counts as used."""
        if not caller.is_named:
            return True
        now_ms = self._clock()
        has_expired = caller.expires_at_ms is not None and caller.expires_at_ms <= now_ms
        if has_expired or caller.digest not in self._known.by_key:
            return False
        self._used_ms[caller.digest] = now_ms
        return True

    def role(self, authorization: str) -> AnyRole | None:
        caller = self.with_key(_bearer(authorization))
        return caller and caller.role

    def authorise(self, authorization: str, needed: Role, *also: AnyRole) -> Caller:
        """Returns the caller, if their role will do. Their scope is yet to be checked."""
        if (caller := self.with_key(key := _bearer(authorization))) is None:
            raise self.refusal(key, "Send a valid key, as `Authorization: Bearer KEY`.")
        if caller.role not in (needed, "admin", *also):
            detail = f"This call needs the {needed} role; the key has the {caller.role} role."
            raise Problem(403, "forbidden", detail)
        return caller

    def refusal(self, key: str, advice: str) -> Problem:
        """Returns the Problem for a key that will not do, with the `advice` if no more can be said."""
        caller = self._known.by_key.get(digest_of(key))
        has_lapsed = not self.holds(caller) if caller else digest_of(key) in self._revoked
        if has_lapsed:
            return lapsed()
        if key.startswith(PREFIX) and not (caller or self._known.version or self._sql.read_at):
            return unavailable("The named keys cannot be read yet. Try again shortly.")
        return Problem(401, "unauthorized", advice)

    def note_uses(self) -> None:
        """Tells SQL of the keys' last uses: of a first one at once, and then once a minute."""
        now_ms, due = self._clock(), {}
        for digest, used_ms in self._used_ms.copy().items():
            noted_use_ms, noted_at_ms = self._noted_ms.get(digest, (0, 0))
            if used_ms != noted_use_ms and abs(now_ms - noted_at_ms) >= _NOTING_MS:
                due[digest] = used_ms
        if due:
            with suppress(DatabaseError):  # an outage, which the writer logs
                with self._database.writing() as connection:
                    named_keys.note_uses(connection, due)
                self._noted_ms |= {digest: (used_ms, now_ms) for digest, used_ms in due.items()}

    def _take(self, keyring: Keyring) -> None:
        with self._lock:
            if keyring.version > self._known.version:
                earlier, self._known = self._known, self._index(keyring)
                self._revoked |= earlier.by_key.keys() - self._known.by_key.keys()

    def _index(self, keyring: Keyring) -> _Known:
        named = {
            key.cookie_digest: Caller(
                key.name, key.role, key.digest, scope_of(key.experiments), key.expires_at_ms, is_named=True
            )
            for key in keyring.keys
        }
        # A named key that is also set in the environment keeps its scope, and goes on as unnamed if revoked.
        by_cookie = dict(self._unnamed) | named
        return _Known(keyring.version, {each.digest: each for each in by_cookie.values()}, by_cookie)


def lapsed() -> Problem:
    return Problem(401, "unauthorized", "The key has expired, or has been revoked. Ask an admin for another.")


def _bearer(authorization: str) -> str:
    scheme, _, key = authorization.partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""
