"""Reads and writes many rows at once. Those written are plain tuples in a table's column order."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Select, Table, bindparam
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError, OperationalError

from whicharm.history.database import Connection, cause

Values = tuple[Any, ...]
Row = TypeVar("Row", bound=Values)
Refuse = Callable[[Row, str], None]

_RAISED_BY_A_TRIGGER = "P0001"
_ROW_TOO_LARGE = "54000"
_VALUES_A_QUERY = 10_000


def with_any(
    connection: Connection, query: Select[*Values], column: ColumnElement[Any], values: Collection[Any]
) -> list[Any]:
    """Returns the query's rows that have one of the values in the column, however many values there are."""
    # One parameter, which SQLAlchemy handles far faster than a plain list.
    query, listed = query.where(column.in_(bindparam("values", expanding=True))), list(values)
    pages = (listed[start : start + _VALUES_A_QUERY] for start in range(0, len(listed), _VALUES_A_QUERY))
    return [row for page in pages for row in connection.execute(query, {"values": page}).all()]


def insert_new(
    connection: Connection, table: Table, rows: Sequence[Row], refuse: Refuse[Row] = lambda *_: None
) -> Sequence[Row]:
    """Inserts rows and returns those that were new. Of rows that share a primary key, the first wins.

    `refuse` is called with each row that SQL rejects for another reason, and with that reason.
    """
    if not rows:
        return rows
    # Conflicts are rare, so first try the fast all-or-nothing insert.
    try:
        with connection.begin_nested():
            _insert_all(connection, table, rows)
    except (DBAPIError, connection.dialect.loaded_dbapi.Error) as error:
        if connection.invalidated:
            raise OperationalError(None, None, error) from error  # an outage, and no fault of the rows
        return _insert_with_care(connection, table, rows, refuse)
    return rows


def insert_or_skip(connection: Connection, table: Table, rows: Sequence[Values]) -> None:
    if rows:
        connection.exec_driver_sql(f"{_insert(connection, table)} ON CONFLICT DO NOTHING", list(rows))


def insert_or_add(
    connection: Connection, table: Table, rows: Sequence[Values], least: str = "", most: str = ""
) -> None:
    """Inserts rows. If a row's key is taken, adds its other values to the stored row's (`a = a + new`).

    The columns `least` and `most` keep the lower and the higher of the two values instead, ignoring nulls.
    """

    def merged(name: str) -> str:
        old, new = f"{table.name}.{name}", f"excluded.{name}"
        if comparison := {least: "<", most: ">"}.get(name):
            return f"CASE WHEN {old} IS NULL OR {new} {comparison} {old} THEN {new} ELSE {old} END"
        return f"{old} + {new}"

    key = ", ".join(table.primary_key.columns.keys())
    sums = ", ".join(f"{each.name} = {merged(each.name)}" for each in table.columns if not each.primary_key)
    if rows:
        statement = f"{_insert(connection, table)} ON CONFLICT ({key}) DO UPDATE SET {sums}"
        connection.exec_driver_sql(statement, list(rows))


def insert_or_raise(connection: Connection, table: Table, rows: Sequence[Values], column: str) -> None:
    """Inserts rows. If a row's key is taken, only raises the stored row's `column` to the new value."""
    key, new = ", ".join(table.primary_key.columns.keys()), f"excluded.{column}"
    if rows:
        update = f"UPDATE SET {column} = {new} WHERE {table.name}.{column} < {new}"
        connection.exec_driver_sql(
            f"{_insert(connection, table)} ON CONFLICT ({key}) DO {update}", list(rows)
        )


def update_all(connection: Connection, table: Table, rows: Sequence[Values]) -> None:
    """Updates rows, matching each by its first column, which is the key."""
    key, *others = (f"{column.name} = {_mark(connection)}" for column in table.columns)
    if rows:
        statement = f"UPDATE {table.name} SET {', '.join(others)} WHERE {key}"
        connection.exec_driver_sql(statement, [(*row[1:], row[0]) for row in rows])


def _mark(connection: Connection) -> str:
    return "?" if connection.dialect.name == "sqlite" else "%s"


def _insert(connection: Connection, table: Table) -> str:
    names, mark = table.columns.keys(), _mark(connection)
    return f"INSERT INTO {table.name} ({', '.join(names)}) VALUES ({', '.join([mark] * len(names))})"


def _insert_all(connection: Connection, table: Table, rows: Sequence[Values]) -> None:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql(_insert(connection, table), list(rows))
        return
    driver: Any = connection.connection.driver_connection
    statement = f"COPY {table.name} ({', '.join(table.columns.keys())}) FROM STDIN"
    with driver.cursor() as cursor, cursor.copy(statement) as copy:
        for row in rows:
            copy.write_row(row)


def _insert_with_care(
    connection: Connection, table: Table, rows: Sequence[Row], refuse: Refuse[Row]
) -> list[Row]:
    """Inserts rows and returns the new ones, skipping duplicates. Bisects to find rows that SQL refuses."""
    key, names = list(table.primary_key.columns), table.columns.keys()
    insert = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)
    statement = insert.on_conflict_do_nothing(index_elements=key).returning(*key)
    try:
        with connection.begin_nested():
            new = connection.execute(statement, [dict(zip(names, row, strict=True)) for row in rows]).all()
    except DBAPIError as error:
        is_row_error = getattr(error.orig, "sqlstate", None) in (_RAISED_BY_A_TRIGGER, _ROW_TOO_LARGE)
        if not (is_row_error or isinstance(error, IntegrityError | DataError)):
            raise
        if len(rows) == 1:
            refuse(rows[0], cause(error))
            return []
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        return [row for half in halves for row in _insert_with_care(connection, table, half, refuse)]
    first = {row[: len(key)]: row for row in reversed(rows)}
    return [first[tuple(new_key)] for new_key in new]
