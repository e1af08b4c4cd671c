"""Every setting, and the variable that it comes from. No message repeats a value: most hold secrets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from whicharm.live import topologies
from whicharm.problems import Problem
from whicharm.web.auth import Keys

DEFAULT_DATA_DIR = "whicharm-data"
KEY_VARIABLES = ("WHICHARM_ADMIN_KEYS", "WHICHARM_VIEWER_KEYS", "WHICHARM_CLIENT_KEYS")
_KEY = re.compile(r"[!-~]{16,}")


@dataclass(frozen=True)
class Settings:
    data_dir: Path
    database_url: str = field(repr=False)
    redis_url: str | None = field(default=None, repr=False)  # None: a private Redis
    keys: Keys | None = None  # None: those in the data folder
    key: str | None = field(default=None, repr=False)  # what a command sends to a service

    @property
    def self_contained(self) -> bool:
        return self.redis_url is None and self.database_in_data_dir

    @property
    def database_in_data_dir(self) -> bool:
        return self.database_url == _sqlite_in(self.data_dir)


def load(environment: Mapping[str, str], data_dir: Path | None = None) -> Settings:
    """A flag wins over its variable, and an empty variable is an unset one."""
    given = {name: value.strip() for name, value in environment.items() if value.strip()}
    data_dir = (data_dir or Path(given.get("WHICHARM_DATA_DIR", DEFAULT_DATA_DIR))).expanduser().absolute()
    return Settings(
        data_dir=data_dir,
        database_url=_database_url(given.get("WHICHARM_DATABASE_URL", _sqlite_in(data_dir))),
        redis_url=_redis_url(given["WHICHARM_REDIS_URL"]) if "WHICHARM_REDIS_URL" in given else None,
        keys=_keys(given) if given.keys() & KEY_VARIABLES else None,
        key=_key("WHICHARM_KEY", given["WHICHARM_KEY"]) if "WHICHARM_KEY" in given else None,
    )


def _bad(variable: str, complaint: str) -> Problem:
    return Problem(422, "invalid_setting", f"{variable} {complaint}.", variable)


def _sqlite_in(data_dir: Path) -> str:
    return f"sqlite:///{quote(str(data_dir))}/history.db"


def _database_url(text: str) -> str:
    refusal = _bad(
        "WHICHARM_DATABASE_URL",
        "must look like postgresql://user:password@host/name or sqlite:////path/history.db",
    )
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        raise refusal from None
    is_file = url.drivername == "sqlite" and not url.host and url.database not in (None, "", ":memory:")
    if not is_file and url.drivername not in ("postgres", "postgresql", "postgresql+psycopg"):
        raise refusal
    return text


def _redis_url(text: str) -> str:
    try:
        topologies.parse(text)
    except ValueError:
        complaint = (
            "must look like redis://:password@host:6379/0, rediss://…, unix:///path,"
            " redis+sentinel://host:port,host:port/primary or redis+cluster://host:port,host:port,"
            " the password URL-encoded"
        )
        raise _bad("WHICHARM_REDIS_URL", complaint) from None
    return text


def _key(variable: str, key: str) -> str:
    if not _KEY.fullmatch(key):
        raise _bad(variable, "holds a bad key: a key is at least 16 ASCII characters, without spaces")
    return key


def _keys(given: Mapping[str, str]) -> Keys:
    by_role: list[tuple[str, ...]] = []
    for variable in KEY_VARIABLES:
        keys = tuple(_key(variable, key.strip()) for key in given.get(variable, "").split(",") if key.strip())
        if variable in given and not keys:
            raise _bad(variable, "holds no key")
        if any(key in stronger for stronger in by_role for key in keys):
            raise _bad(variable, "repeats a key of another role. Give each role keys of its own")
        by_role.append(keys)
    return Keys(*by_role)
