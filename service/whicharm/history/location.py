"""Parses a database URL. Separate from `database`, so that checking a setting does not import SQLAlchemy."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote


def location(url: str) -> Path | dict[str, Any]:
    """Returns SQLite's file, or libpq's connection options. Raises ValueError for any other URL."""
    if scheme := re.match(r"(postgres|postgresql|postgresql\+psycopg)://", url):
        import psycopg  # here, since it adds 20 MB to each process

        try:
            return psycopg.conninfo.conninfo_to_dict(f"postgresql://{url[scheme.end() :]}")
        except psycopg.Error:
            raise ValueError("libpq cannot read it") from None
    file = re.match(r"sqlite:///([^?]+)", url)
    if not file or file[1] == ":memory:":
        raise ValueError("neither PostgreSQL nor a SQLite file")
    return Path(unquote(file[1]))
