"""Finds the running service, and the admin key to send it."""

import ipaddress
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from urllib3.util import Url

from whicharm.cli.options import json_option, settings_option
from whicharm.client import Client
from whicharm.client.transport import parse_url
from whicharm.problems import Problem
from whicharm.runtime import folder, keyfile
from whicharm.runtime.settings import Settings

_DEFAULT_URL = "http://127.0.0.1:8000"
# No visitor is waiting, so a command can wait for a busy service.
_TIMEOUT_SECONDS = 60

# Passes `url: str | None`.
url_option = click.option(
    "--url",
    help="The service. Its key is WHICHARM_KEY or, for a loopback address, the first of WHICHARM_ADMIN_KEYS"
    f" or the data folder's admin key.  [default: the one on the data folder, or {_DEFAULT_URL}]",
)


def service_options(command: Callable[..., None]) -> Callable[..., None]:
    """Passes `url`, `as_json` and `settings`."""
    return url_option(json_option(settings_option(command)))


@contextmanager
def connected(settings: Settings, url: str | None) -> Iterator[Client]:
    """Yields a client of the running service. Adds hints, such as "Check --url", to the client's errors."""
    if url is None:
        # Prefer the `serve` on this data folder, so that its key is not sent to another port.
        url = folder.holder(settings.data_dir).url or _DEFAULT_URL
    address = parse_url(url, "--url")
    key = _key(settings, address)
    with Client(address.url, key, choose_seconds=_TIMEOUT_SECONDS, reward_seconds=_TIMEOUT_SECONDS) as client:
        try:
            yield client
        except Problem as problem:
            raise Problem(problem.status, problem.code, problem.detail + _hint(problem)) from None


def is_loopback(url: Url) -> bool:
    try:
        return ipaddress.ip_address((url.host or "").strip("[]")).is_loopback
    except ValueError:
        return url.host == "localhost"


def _key(settings: Settings, address: Url) -> str:
    if settings.key:
        return settings.key
    if not is_loopback(address):
        remedy = f"Set WHICHARM_KEY to an admin key of {address.host}."
        raise Problem(401, "key_needed", f"{remedy} Local keys go to loopback addresses only.")
    # The keys that `serve` accepts under these settings.
    admin_keys = (settings.keys or keyfile.read(settings.data_dir)).admin
    if not admin_keys:
        raise Problem(401, "key_needed", "Set WHICHARM_KEY to an admin key of the service.")
    return admin_keys[0]


def _hint(problem: Problem) -> str:
    if problem.code == "unreachable":
        return " Start `whicharm serve`, or give --url."
    if problem.code == "not_whicharm":
        return " Check --url."
    is_wrong_key = problem.status in (401, 403) and problem.code != "out_of_scope"
    return " Set WHICHARM_KEY to an admin key of that service." if is_wrong_key else ""
