"""Connections and transactions, the same on every database."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, Engine, Row, create_engine, event, make_url, select

from whicharm.history.tables import shards

LOCK_TIMEOUT_SECONDS = 5


class Database:
    def __init__(self, url: str) -> None:
        self.engine = _sqlite(url)

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self.engine.begin() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self.engine.connect().execution_options(writing=True) as connection, connection.begin():
            yield connection

    def close(self) -> None:
        self.engine.dispose()


def lock_shard(connection: Connection, shard: int) -> Row[Any]:
    """Held until the transaction ends. On SQLite, any writing transaction holds all shards."""
    return connection.execute(select(shards).where(shards.c.shard == shard).with_for_update()).one()


def _sqlite(url: str) -> Engine:
    # Parameters hold user ids, which must not reach a log through an error's text.
    engine = create_engine(
        make_url(url), hide_parameters=True, connect_args={"timeout": LOCK_TIMEOUT_SECONDS}
    )

    @event.listens_for(engine, "connect")
    def configure(driver: Any, _: Any) -> None:
        driver.isolation_level = None
        # FULL, because a commit is what allows Redis to forget an event.
        driver.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A transaction that reads and then writes fails at once unless it took the lock first.
        writing = connection.get_execution_options().get("writing")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")

    return engine
