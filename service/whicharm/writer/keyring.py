"""Keeps Redis's copy of the keyring the same as SQL's."""

from dataclasses import dataclass

from whicharm.history import named_keys
from whicharm.history.database import Database
from whicharm.live.keyring import RedisKeyring


@dataclass
class KeyringPublisher:
    database: Database
    in_redis: RedisKeyring

    def publish(self) -> None:
        """Copies SQL's keyring to Redis, if their versions differ."""
        published = self.in_redis.version()
        with self.database.reading() as connection:
            stored = named_keys.version(connection)
        if published == stored:
            return
        if published > stored:
            # SQL has gone back in time. Workers only go forward, so its keys need a new version.
            with self.database.writing() as connection:
                named_keys.lock(connection)
                named_keys.raise_version(connection, published + 1)
        with self.database.writing() as connection:
            named_keys.lock(connection)  # or an older keyring could overwrite a newer one
            self.in_redis.write(named_keys.keyring(connection))
