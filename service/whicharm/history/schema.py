"""Migrates a database to the current schema, and stores the installation's identity and heartbeat."""

import secrets
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import func, insert, inspect, select, text, update

from whicharm.history import tables
from whicharm.history.database import Connection, Database
from whicharm.model.experiment import ALL_SHARDS
from whicharm.model.ids import Installation
from whicharm.problems import Problem

# Alembic is imported where it is used. The writer and the web server never need it, and start sooner.
if TYPE_CHECKING:
    from alembic.config import Config

_MIGRATION_LOCK = int.from_bytes(b"whicharm")
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the migrations inside the package. A checkout has them at its top level.
_IN_WHEEL = _PACKAGE / "migrations"
_MIGRATIONS = _IN_WHEEL if (_IN_WHEEL / "env.py").exists() else _PACKAGE.parents[1] / "migrations"


def _config() -> "Config":
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    return config


@cache
def _revisions() -> list[str]:
    """Returns the schema's revisions, the latest first."""
    from alembic.script import ScriptDirectory

    return [script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions()]


def head() -> str:
    return _revisions()[0]


def is_current(connection: Connection) -> bool:
    """Returns whether the schema is the latest. Raises a Problem if it is newer, or is not Whicharm's."""
    from alembic.runtime.migration import MigrationContext

    revision = MigrationContext.configure(connection).get_current_revision()
    if revision and not all(map(inspect(connection).has_table, ("installation", "shards"))):
        detail = "Another application keeps its tables in this database. Give Whicharm a database of its own."
        raise Problem(409, "foreign_database", detail)
    if revision and revision not in _revisions():
        detail = f"The database has schema {revision}, from a later Whicharm. Upgrade this one."
        raise Problem(409, "newer_schema", detail)
    return revision == head()


def migrate(database: Database) -> Installation:
    with database.writing() as connection:
        if connection.dialect.name == "postgresql":
            # Nodes that start together take turns, however long a migration lasts.
            connection.execute(text("SET LOCAL lock_timeout = 0"))
            connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        if not is_current(connection):
            from alembic import command
            from alembic.util import CommandError

            config = _config()
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise Problem(409, "upgrade_refused", str(error)) from error
        if connection.scalar(select(tables.installation.c.id)) is None:
            identity = {"one": 1, "id": secrets.token_hex(8), "secret": secrets.token_bytes(32)}
            connection.execute(insert(tables.installation), identity)
            rows = [{"shard": shard, "cursor": "start", "revision": "start"} for shard in ALL_SHARDS]
            connection.execute(insert(tables.shards), rows)
        return installation(connection)


def installation(connection: Connection) -> Installation:
    row = connection.execute(select(tables.installation)).one()
    return Installation(row.id, row.secret)


def lock_heartbeat(connection: Connection) -> tuple[str | None, int | None]:
    """Locks the `installation` row, and returns the id of the Redis in use and the last heartbeat's time."""
    row = connection.execute(select(tables.installation).with_for_update()).one()
    return row.redis_id, row.beat_at_ms


def write_heartbeat(connection: Connection, **columns: str | int | None) -> None:
    connection.execute(update(tables.installation).values(columns))
