"""Limits a query to a key's scope."""

from sqlalchemy import ColumnElement, or_, true

from whicharm.history.database import Condition, Connection
from whicharm.model.access import Scope


def within(connection: Connection, name: ColumnElement[str], scope: Scope) -> Condition:
    """Returns the condition that the column `name` is in the scope. A null is in no limited scope."""
    if scope.patterns is None:
        return true()
    if connection.dialect.name == "sqlite":  # whose LIKE ignores letter case
        return or_(*(name.bool_op("GLOB")(each) for each in scope.patterns))
    return or_(*(name.like(each.replace("_", "/_").replace("*", "%"), "/") for each in scope.patterns))
