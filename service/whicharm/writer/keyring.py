"""Keeps Redis's copy of the keyring the same as SQL's."""

from dataclasses import dataclass

from whicharm.history import named_keys
from whicharm.history.changes import Author
from whicharm.history.database import Database
from whicharm.live.keyring import RedisKeyring
from whicharm.model.clock import Clock


@dataclass
class KeyringPublisher:
    database: Database
    in_redis: RedisKeyring
    clock: Clock

    def publish(self) -> None:
        """Copies SQL's keyring to Redis, if their versions differ."""
        published = self.in_redis.version()
        with self.database.reading() as connection:
            stored = named_keys.version(connection)
        if published == stored:
            return
        if published > stored:
            self._mend_restored(published)
        with self.database.writing() as connection:
            named_keys.lock(connection)  # or an older keyring could overwrite a newer one
            self.in_redis.write(named_keys.keyring(connection))

    def _mend_restored(self, published: int) -> None:
        """SQL has gone back in time, and may have keys that were revoked since."""
        revoked, author = self.in_redis.revoked(), Author(reason="A restored database had brought it back.")
        with self.database.writing() as connection:
            named_keys.lock(connection)
            for key in named_keys.keyring(connection).keys:
                if key.digest in revoked:
                    named_keys.remove(connection, key, self.clock(), author)
            named_keys.raise_version(connection, published + 1)  # since workers only go forward
