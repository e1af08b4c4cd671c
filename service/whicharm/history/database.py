"""Connections and transactions, the same on SQLite and PostgreSQL."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import URL, Connection, Engine, Row, create_engine, event, make_url, select
from sqlalchemy.exc import DBAPIError

from whicharm.history.tables import shards

LOCK_TIMEOUT_SECONDS = 5
# Frees the shards of a node that froze or was cut off while it held them.
_ABANDONED_SECONDS = 30


class Database:
    def __init__(self, url: str) -> None:
        parsed = make_url(url)
        self.engine = _sqlite(parsed) if parsed.get_backend_name() == "sqlite" else _postgresql(parsed)
        # One snapshot for all of a report's queries. SQLite gives that by itself.
        snapshot = {} if self.engine.name == "sqlite" else {"isolation_level": "REPEATABLE READ"}
        self._for_reading = self.engine.execution_options(**snapshot)
        self._for_writing = self.engine.execution_options(writing=True)

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._for_reading.begin() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self._for_writing.begin() as connection:
            yield connection

    def close(self) -> None:
        self.engine.dispose()


def lock_shard(connection: Connection, shard: int) -> Row[Any]:
    """Held until the transaction ends. On SQLite, any writing transaction holds all shards."""
    return connection.execute(select(shards).where(shards.c.shard == shard).with_for_update()).one()


def try_shard(connection: Connection, shard: int) -> Row[Any] | None:
    """Gives None at once if another node has it."""
    query = select(shards).where(shards.c.shard == shard).with_for_update(skip_locked=True)
    return connection.execute(query).first()


def cause(error: Exception) -> str:
    """The driver's first line. Later ones quote the row, which can hold a user id."""
    return str(error.orig if isinstance(error, DBAPIError) else error).partition("\n")[0]


def _postgresql(url: URL) -> Engine:
    patience = {
        "connect_timeout": "3",
        "keepalives_idle": "5",
        "keepalives_interval": "2",
        "tcp_user_timeout": "15000",
    }
    url = url.set(drivername="postgresql+psycopg", query=patience | dict(url.query))
    engine = create_engine(url, hide_parameters=True, pool_pre_ping=True, pool_timeout=LOCK_TIMEOUT_SECONDS)

    @event.listens_for(engine, "connect")
    def configure(driver: Any, _: Any) -> None:
        driver.execute(f"SET lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'")
        driver.execute(f"SET idle_in_transaction_session_timeout = '{_ABANDONED_SECONDS}s'")
        # A commit is what allows Redis to forget an event, so it must be on disk.
        driver.execute(
            "SELECT set_config('synchronous_commit', 'local', false)"
            " WHERE current_setting('synchronous_commit') = 'off'"
        )
        driver.commit()

    return engine


def _sqlite(url: URL) -> Engine:
    # Parameters hold user ids, which must not reach a log through an error's text.
    engine = create_engine(url, hide_parameters=True, connect_args={"timeout": LOCK_TIMEOUT_SECONDS})

    @event.listens_for(engine, "connect")
    def configure(driver: Any, _: Any) -> None:
        driver.isolation_level = None
        # FULL, because a commit is what allows Redis to forget an event.
        driver.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON")
        # The index of users is written all over, so its pages are worth keeping and copying back rarely.
        driver.executescript("PRAGMA wal_autocheckpoint=20000; PRAGMA journal_size_limit=100000000")
        # A savepoint copies each page that it changes, and would write all those copies to a file.
        driver.execute("PRAGMA temp_store=MEMORY")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A transaction that reads and then writes fails at once unless it took the lock first.
        writing = connection.get_execution_options().get("writing")
        connection.exec_driver_sql(f"PRAGMA cache_size=-{64_000 if writing else 2000}")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")

    return engine
