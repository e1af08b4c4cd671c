"""Failures that are no bug, and so get one line instead of a traceback."""

import re

from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from whicharm.problems import Problem

EXPECTED = (Problem, OSError, SQLAlchemyError)

_PASSWORD = re.compile(r"(://[^\s:/]*:)\S*(?=@)|(password=)[^\s&]+")


def one_line(error: Exception) -> str:
    if isinstance(error, SQLAlchemyError):
        # The driver's own words, without the statement.
        text = f"The database failed: {error.orig if isinstance(error, DBAPIError) else error}"
    elif isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}"
    else:
        text = str(error)
    return _PASSWORD.sub(r"\1\2***", " ".join(text.split()))
