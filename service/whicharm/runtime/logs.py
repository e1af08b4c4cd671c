"""Logs: plain lines on a terminal and JSON elsewhere, with no key, password or user id."""

import logging
import sys
import traceback
from datetime import UTC, datetime

import msgspec

from whicharm.runtime.failures import one_line, without_passwords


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
