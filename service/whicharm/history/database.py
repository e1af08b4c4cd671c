"""Connections and transactions, the same on SQLite and PostgreSQL."""

import sqlite3
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias

import sqlalchemy
from sqlalchemy import Engine, create_engine, event
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from whicharm.history.location import location
from whicharm.problems import Problem

Condition: TypeAlias = sqlalchemy.ColumnElement[bool]
# Other packages pass connections along and catch these, and import no SQLAlchemy themselves.
Connection: TypeAlias = sqlalchemy.Connection
DatabaseError = sqlalchemy.exc.SQLAlchemyError
OUTAGES = (OperationalError, InterfaceError, PoolTimeoutError)
LOCK_TIMEOUT_SECONDS = 5
# Long work pauses for this long between transactions, so that whoever waits for the lock gets it.
TURN_SECONDS = 0.005
# PostgreSQL ends a transaction that is idle for this long, which frees the locks of a frozen or lost node.
_ABANDONED_SECONDS = 30
_TIMEOUTS = {"connect_timeout": 3, "keepalives_idle": 5, "keepalives_interval": 2, "tcp_user_timeout": 15000}
# The first version with RETURNING.
_OLDEST_SQLITE = (3, 35)
# Set in each transaction, since behind PgBouncer the next one may run in another session.
# A commit is what allows Redis to forget an event, so it must be on disk.
_TRANSACTION_SETTINGS = f"""
    SELECT current_setting('transaction_read_only')::boolean,
        set_config('lock_timeout', '{LOCK_TIMEOUT_SECONDS}s', true),
        set_config('idle_in_transaction_session_timeout', '{_ABANDONED_SECONDS}s', true),
        CASE current_setting('synchronous_commit')
            WHEN 'off' THEN set_config('synchronous_commit', 'local', true) END
"""


class Database:
    def __init__(self, url: str, *, in_bulk: bool = False, only_reads: bool = False) -> None:
        """Opens a pool of connections. `in_bulk` gives SQLite the larger cache that storing events needs.

        A read-only PostgreSQL server, such as a standby, counts as down unless `only_reads` is set.
        """
        place = location(url)
        self.engine = _sqlite(url, in_bulk) if isinstance(place, Path) else _postgresql(place, only_reads)
        # One snapshot for all of a report's queries. SQLite gives that by itself.
        snapshot = {} if self.engine.name == "sqlite" else {"isolation_level": "REPEATABLE READ"}
        self._for_reading = self.engine.execution_options(**snapshot)
        self._for_writing = self.engine.execution_options(writing=True)

    def reading(self) -> AbstractContextManager[Connection]:
        return self._for_reading.begin()

    def writing(self) -> AbstractContextManager[Connection]:
        return self._for_writing.begin()

    def rewrite_files(self) -> float:
        """Vacuums SQLite to remove deleted values, and returns for how many seconds writers were blocked.

        `secure_delete` is not enough: a page that has been split can keep a stale copy of a value.
        """
        if self.engine.name != "sqlite":
            return 0
        with self.engine.connect() as connection:
            driver: Any = connection.connection.driver_connection
            connection.detach()  # its settings change, so it must not go back to the pool
            try:
                started = time.monotonic()
                driver.executescript("PRAGMA temp_store=FILE; VACUUM; PRAGMA busy_timeout=100")
                seconds = time.monotonic() - started
                # The log can be emptied only while nobody reads from it.
                while driver.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    time.sleep(1)
            except sqlite3.Error as error:
                raise OperationalError("VACUUM", None, error) from error
        return seconds

    def close(self) -> None:
        self.engine.dispose()


def cause(error: BaseException) -> str:
    """Returns the first line of the driver's error. Later lines can quote a row, and so a user id."""
    return str(error.orig if isinstance(error, DBAPIError) else error).partition("\n")[0]


def _postgresql(options: dict[str, Any], only_reads: bool) -> Engine:
    # Of several hosts, libpq would otherwise take the first that answers, even a standby.
    takes_any = only_reads and "," not in options.get("host", "")
    defaults = _TIMEOUTS | {"target_session_attrs": "any" if takes_any else "read-write"}
    engine = create_engine(
        "postgresql+psycopg://",
        # A prepared statement belongs to one session, and PgBouncer shares those out.
        connect_args=defaults | options | {"client_encoding": "UTF8", "prepare_threshold": None},
        hide_parameters=True,
        pool_pre_ping=True,
        pool_timeout=LOCK_TIMEOUT_SECONDS,
    )

    @event.listens_for(engine, "connect")
    def require_utf8(driver: Any, _: Any) -> None:
        if (encoding := driver.info.parameter_status("server_encoding")) != "UTF8":
            detail = f"The database's encoding is {encoding}, and user ids need UTF8."
            remedy = "Make one with: createdb --encoding UTF8 --template template0"
            raise Problem(409, "unsafe_database", f"{detail} {remedy}")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        is_read_only = connection.exec_driver_sql(_TRANSACTION_SETTINGS).scalar()
        if is_read_only and not only_reads:
            connection.invalidate()  # so that the next connection looks for the primary again
            raise OperationalError("BEGIN", None, OSError("the server is read-only"))

    return engine


def _sqlite(url: str, in_bulk: bool) -> Engine:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        detail = f"This Python has SQLite {sqlite3.sqlite_version}, and 3.35 or later is needed."
        raise Problem(409, "unsafe_database", f"{detail} Use a newer Python, or PostgreSQL.")
    # A cached statement would keep its last parameters, which can be a whole definition.
    options = {"timeout": LOCK_TIMEOUT_SECONDS, "cached_statements": 0}
    # Parameters hold user ids, which must not reach a log through an error's text.
    engine = create_engine(url, hide_parameters=True, connect_args=options)

    @event.listens_for(engine, "connect")
    def configure(driver: Any, _: Any) -> None:
        driver.isolation_level = None
        # FULL, because a commit is what allows Redis to forget an event.
        driver.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON")
        # Writes to the user index are scattered, so rare checkpoints copy far fewer pages.
        driver.executescript("PRAGMA wal_autocheckpoint=20000; PRAGMA journal_size_limit=100000000")
        # A savepoint copies each page that it changes, and would write all those copies to a file.
        driver.execute("PRAGMA temp_store=MEMORY")
        driver.execute("PRAGMA secure_delete=ON")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A transaction that reads and then writes fails at once unless it took the lock first.
        writing = connection.get_execution_options().get("writing")
        connection.exec_driver_sql(f"PRAGMA cache_size=-{64_000 if writing and in_bulk else 2000}")
        if writing:
            _take_write_lock(connection)
        else:
            connection.exec_driver_sql("BEGIN")

    return engine


def _take_write_lock(connection: Connection) -> None:
    """Polls for the write lock. SQLite's own retries, 100 ms apart, would miss a briefly free lock."""
    driver: Any = connection.connection.driver_connection
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    driver.execute("PRAGMA busy_timeout=0")
    try:
        while True:
            try:
                driver.execute("BEGIN IMMEDIATE")
                return
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                    raise OperationalError("BEGIN IMMEDIATE", None, error) from error
            time.sleep(TURN_SECONDS / 2)
    finally:
        driver.execute(f"PRAGMA busy_timeout={LOCK_TIMEOUT_SECONDS * 1000}")
