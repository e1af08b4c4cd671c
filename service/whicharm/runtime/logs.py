"""Sets up logging, as plain text on a terminal and as JSON elsewhere, and keeps passwords out of errors."""

import logging
import re
import sys
import traceback
from datetime import UTC, datetime

import msgspec

from whicharm.problems import Problem

_PASSWORD = re.compile(r"(://[^\s:/]*:)\S*(?=@)|(password=)[^\s&]+")


def without_passwords(text: str) -> str:
    return _PASSWORD.sub(r"\1\2***", text)


def is_expected(error: BaseException) -> bool:
    """Returns True for a Problem, OSError or database error, which commands print without a traceback."""
    return isinstance(error, Problem | OSError) or _is_from_database(error)


def _is_from_database(error: BaseException) -> bool:
    # Checked by module name, so that a command that uses no database need not load SQLAlchemy.
    return type(error).__module__.startswith("sqlalchemy.")


def one_line(error: BaseException) -> str:
    if _is_from_database(error):
        from whicharm.history.database import cause

        text = f"The database failed: {cause(error)}"
    elif isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}"
    else:
        text = str(error)
    return without_passwords(" ".join(text.split()))


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        message = without_passwords(record.getMessage())
        error = record.exc_info[1] if record.exc_info else None
        trace = "" if error is None else _trace(error)
        if not self._as_json:
            return f"{message}\n{trace}".rstrip()
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "process": record.process,
            "message": message,
        }
        return msgspec.json.encode(entry | ({"error": trace} if trace else {})).decode()


def _trace(error: BaseException) -> str:
    return f"{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}: {one_line(error)}"


def configure() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=not sys.stderr.isatty()))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("whicharm").setLevel(logging.INFO)
    gunicorn = logging.getLogger("gunicorn.error")
    gunicorn.handlers, gunicorn.propagate = [], True
