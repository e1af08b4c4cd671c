"""Failures that are no bug, and so get one line instead of a traceback."""

import re

from sqlalchemy.exc import SQLAlchemyError

from whicharm.history.database import cause
from whicharm.problems import Problem

EXPECTED = (Problem, OSError, SQLAlchemyError)

_PASSWORD = re.compile(r"(://[^\s:/]*:)\S*(?=@)|(password=)[^\s&]+")


def without_passwords(text: str) -> str:
    return _PASSWORD.sub(r"\1\2***", text)


def one_line(error: BaseException) -> str:
    if isinstance(error, SQLAlchemyError):
        text = f"The database failed: {cause(error)}"
    elif isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}"
    else:
        text = str(error)
    return without_passwords(" ".join(text.split()))
