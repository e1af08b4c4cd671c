"""Reads the settings from environment variables. Errors never quote a value, since most hold secrets."""

import re
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_network
from pathlib import Path
from urllib.parse import quote

from urllib3.util import parse_url

from whicharm.history import location
from whicharm.live import topologies
from whicharm.problems import Problem
from whicharm.web.api.browsers import Network
from whicharm.web.auth import Keys

DEFAULT_DATA_DIR = "whicharm-data"
DEFAULT_PUBLIC_RATE_LIMIT = 120
# Longer than the usual 60 s of a proxy or a pool, so that they close first and lose no request.
DEFAULT_IDLE_SECONDS = 75
KEY_VARIABLES = ("WHICHARM_ADMIN_KEYS", "WHICHARM_VIEWER_KEYS", "WHICHARM_CLIENT_KEYS")
_KEY = re.compile(r"[!-~]{16,}")
_ORIGIN = re.compile(r"(https?)://([a-z0-9_-]+(?:\.[a-z0-9_-]+)*|\[[0-9a-f:]+\])(?::([1-9][0-9]{0,4}))?/?")
# Standard Webhooks asks for 24 bytes. Earlier releases took 16, and receivers may still hold such a secret.
_SECRET_BYTES, _TOLERATED_SECRET_BYTES = 24, 16
_SECRET_ADVICE = 'Make one with: echo "whsec_$(openssl rand -base64 32)"'
_USUAL_PORTS = {"http": "80", "https": "443"}


@dataclass(frozen=True)
class Settings:
    data_dir: Path
    database_url: str = field(repr=False)
    redis_url: str | None = field(default=None, repr=False)  # None: a private Redis
    keys: Keys | None = None  # None: those in the data folder
    key: str | None = field(default=None, repr=False)  # the key that CLI commands send to a running service
    public_keys: tuple[str, ...] = field(default=(), repr=False)
    cors_origins: frozenset[str] = frozenset()
    public_rate_limit: int = DEFAULT_PUBLIC_RATE_LIMIT
    trusted_proxies: tuple[Network, ...] = ()
    idle_seconds: int = DEFAULT_IDLE_SECONDS
    webhook_urls: tuple[str, ...] = field(default=(), repr=False)
    webhook_secret: str = field(default="", repr=False)
    retain_days: int | None = None  # None: for good

    @property
    def self_contained(self) -> bool:
        return self.redis_url is None and self.database_in_data_dir

    @property
    def database_in_data_dir(self) -> bool:
        return self.database_url == _sqlite_in(self.data_dir)

    @property
    def warnings(self) -> list[str]:
        if not self.webhook_secret or _secret_bytes(self.webhook_secret) >= _SECRET_BYTES:
            return []
        return [f"WHICHARM_WEBHOOK_SECRET should have at least {_SECRET_BYTES} bytes. {_SECRET_ADVICE}"]


def load(environment: Mapping[str, str], data_dir: Path | None = None) -> Settings:
    """Reads the Settings. An empty variable counts as unset, and `data_dir` overrides WHICHARM_DATA_DIR."""
    given = {name: value.strip() for name, value in environment.items() if value.strip()}
    data_dir = (data_dir or Path(given.get("WHICHARM_DATA_DIR", DEFAULT_DATA_DIR))).expanduser().absolute()
    return Settings(
        data_dir=data_dir,
        database_url=_database_url(given.get("WHICHARM_DATABASE_URL", _sqlite_in(data_dir))),
        redis_url=_redis_url(given["WHICHARM_REDIS_URL"]) if "WHICHARM_REDIS_URL" in given else None,
        keys=_keys(given) if given.keys() & KEY_VARIABLES else None,
        key=_key("WHICHARM_KEY", given["WHICHARM_KEY"]) if "WHICHARM_KEY" in given else None,
        public_keys=_key_list(given, "WHICHARM_PUBLIC_KEYS"),
        cors_origins=frozenset(map(_origin, _items(given, "WHICHARM_CORS_ORIGINS"))),
        public_rate_limit=_rate_limit(given),
        trusted_proxies=tuple(map(_network, _items(given, "WHICHARM_TRUSTED_PROXIES"))),
        idle_seconds=_idle_seconds(given),
        webhook_urls=tuple(dict.fromkeys(map(_webhook_url, _items(given, "WHICHARM_WEBHOOK_URLS")))),
        webhook_secret=_webhook_secret(given),
        retain_days=_retain_days(given),
    )


def _bad(variable: str, complaint: str) -> Problem:
    return Problem(422, "invalid_setting", f"{variable} {complaint}.", variable)


def _sqlite_in(data_dir: Path) -> str:
    return f"sqlite:///{quote(str(data_dir))}/history.db"


def _database_url(text: str) -> str:
    try:
        location.location(text)
    except ValueError:
        complaint = (
            "must look like postgresql://user:password@host/name, with libpq's options and the password"
            " URL-encoded, or sqlite:////path/history.db"
        )
        raise _bad("WHICHARM_DATABASE_URL", complaint) from None
    return text


def _redis_url(text: str) -> str:
    try:
        topologies.parse(text)
    except topologies.UnusableOption as error:
        complaint = f"has the option `{error}`, which cannot be used. Remove it"
    except ValueError:
        complaint = (
            "must look like redis://:password@host:6379/0, rediss://…, unix:///path,"
            " redis+sentinel://host:port,host:port/primary or redis+cluster://host:port,host:port,"
            " the password URL-encoded"
        )
    else:
        return text
    raise _bad("WHICHARM_REDIS_URL", complaint)


def _key(variable: str, key: str) -> str:
    if not _KEY.fullmatch(key):
        raise _bad(variable, "holds a bad key: a key is at least 16 ASCII characters, without spaces")
    return key


def _items(given: Mapping[str, str], variable: str) -> list[str]:
    return [item.strip() for item in given.get(variable, "").split(",") if item.strip()]


def _origin(text: str) -> str:
    """Returns the origin as a browser sends it: in lower case, and without a default port."""
    match = _ORIGIN.fullmatch(text.lower())
    if not match or int(match[3] or 0) > 65535:
        complaint = (
            "must list origins like https://shop.example or http://localhost:3000,"
            " in ASCII, with no path and no wildcard"
        )
        raise _bad("WHICHARM_CORS_ORIGINS", complaint)
    scheme, host, port = match.groups()
    return f"{scheme}://{host}" + ("" if port in (None, _USUAL_PORTS[scheme]) else f":{port}")


def _rate_limit(given: Mapping[str, str]) -> int:
    variable = "WHICHARM_PUBLIC_RATE_LIMIT"
    if not re.fullmatch(r"[0-9]{1,9}", text := given.get(variable, str(DEFAULT_PUBLIC_RATE_LIMIT))):
        raise _bad(variable, "must be a whole number of trials a minute, or 0 for no limit")
    return int(text)


def _idle_seconds(given: Mapping[str, str]) -> int:
    variable = "WHICHARM_IDLE_SECONDS"
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text := given.get(variable, str(DEFAULT_IDLE_SECONDS))):
        raise _bad(variable, "must be a whole number of seconds, 1 or more")
    return int(text)


def _retain_days(given: Mapping[str, str]) -> int | None:
    if (text := given.get("WHICHARM_RETAIN_DAYS")) and not re.fullmatch(r"[1-9][0-9]{0,4}", text):
        complaint = "must be a whole number of days, from 1 to 99999. Leave it unset to keep every trial"
        raise _bad("WHICHARM_RETAIN_DAYS", complaint)
    return int(text) if text else None


def _network(text: str) -> Network:
    try:
        return ip_network(text, strict=False)
    except ValueError:
        complaint = "must list addresses or networks like 203.0.113.7, 198.51.100.0/24 or 2001:db8::/32"
        raise _bad("WHICHARM_TRUSTED_PROXIES", complaint) from None


def _webhook_url(text: str) -> str:
    with suppress(ValueError):
        url = parse_url(text)
        if url.scheme in _USUAL_PORTS and url.host and not re.search(r"\s", text):
            return text
    raise _bad("WHICHARM_WEBHOOK_URLS", "must list URLs like https://hooks.example/path, with commas between")


def _webhook_secret(given: Mapping[str, str]) -> str:
    variable = "WHICHARM_WEBHOOK_SECRET"
    if variable not in given and not _items(given, "WHICHARM_WEBHOOK_URLS"):
        return ""
    if variable not in given:
        raise _bad(variable, f"is required with WHICHARM_WEBHOOK_URLS. {_SECRET_ADVICE}")
    with suppress(ValueError):
        if _secret_bytes(given[variable]) >= _TOLERATED_SECRET_BYTES:
            return given[variable]
    raise _bad(variable, f"must be whsec_ and at least {_SECRET_BYTES} bytes in base64. {_SECRET_ADVICE}")


def _secret_bytes(secret: str) -> int:
    return len(b64decode(secret.removeprefix("whsec_"), validate=True))


def _key_list(given: Mapping[str, str], variable: str) -> tuple[str, ...]:
    keys = tuple(_key(variable, key) for key in _items(given, variable))
    if variable in given and not keys:
        raise _bad(variable, "holds no key")
    return keys


def check_own_keys(variable: str, keys: tuple[str, ...], other_roles: list[tuple[str, ...]]) -> None:
    if any(key in others for others in other_roles for key in keys):
        raise _bad(variable, "repeats a key of another role. Give each role keys of its own")


def _keys(given: Mapping[str, str]) -> Keys:
    by_role: list[tuple[str, ...]] = []
    for variable in KEY_VARIABLES:
        keys = _key_list(given, variable)
        check_own_keys(variable, keys, by_role)
        by_role.append(keys)
    return Keys(*by_role)
