"""Makes HTTP calls to the service, and raises every failure as a Problem."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import partial
from typing import Any, TypeVar

import msgspec
import urllib3
from urllib3 import exceptions

from .per_process import PerProcess
from .problems import NoAnswer, Problem, invalid
from .service_clock import ServiceClock

T = TypeVar("T")
Json = dict[str, Any]

# Threads beyond this number still get a connection, but it is closed after their call.
KEPT_CONNECTIONS = 64
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


class _Refusal(msgspec.Struct):
    status: int
    code: str
    detail: str
    field: str | None = None


def parse_url(text: str, field: str = "url") -> urllib3.util.Url:
    try:
        url = urllib3.util.parse_url(text if "://" in text else f"http://{text}")
    except exceptions.LocationParseError:
        url = urllib3.util.Url()
    if url.scheme not in ("http", "https") or not url.host or url.auth or url.query or url.fragment:
        raise invalid(field, "takes the service's address, such as http://127.0.0.1:8000.")
    return url


def problem_from(body: object) -> Problem:
    refusal = msgspec.convert(body, _Refusal)
    return _problem_type(refusal.status)(refusal.status, refusal.code, refusal.detail, refusal.field)


def _problem_type(status: int) -> type[Problem]:
    """Returns NoAnswer if a retry may succeed, and else Problem. A 408 or 429 can come from a proxy."""
    return NoAnswer if status >= 500 or status in (408, 429) else Problem


class Transport:
    def __init__(self, url: str, key: str) -> None:
        address = parse_url(url)
        if not re.fullmatch(r"[!-~]+", key or ""):
            raise invalid("key", "must be one of the service's keys, without spaces or line breaks.")
        self._url = address.url.rstrip("/")
        self._prefix = (address.path or "").rstrip("/")
        self._headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        self.clock = ServiceClock()
        # A forked child that read from its parent's sockets would get the parent's answers.
        self._pool = PerProcess(partial(urllib3.connection_from_url, self._url, maxsize=KEPT_CONNECTIONS))

    def close(self) -> None:
        if pool := self._pool.pop():
            pool.close()

    def call(self, method: str, path: str, body: object, kind: type[T], timeout_seconds: float) -> T:
        with self._as_problems():
            reply = self._open(method, path, body, timeout_seconds, preload=True)
        try:
            return msgspec.json.decode(b"{}" if reply.status == 204 else reply.data, type=kind)
        except _UNREADABLE:
            raise self.not_whicharm(reply.status) from None

    def lines(self, path: str, timeout_seconds: float) -> Iterator[bytes]:
        with self._as_problems(), self._open("GET", path, None, timeout_seconds, preload=False) as reply:
            yield from reply

    def _open(
        self, method: str, path: str, body: object, timeout_seconds: float, preload: bool
    ) -> urllib3.BaseHTTPResponse:
        asked_at = time.time()
        # A retry could count a trial twice, and a redirect could carry the key elsewhere.
        reply = self._pool.get().urlopen(
            method,
            self._prefix + path,
            None if body is None else encode(body),
            self._headers,
            retries=False,
            redirect=False,
            timeout=urllib3.Timeout(total=timeout_seconds),
            preload_content=preload,
        )
        self.clock.note(reply.headers.get("Date", ""), asked_at)
        if reply.status < 300:
            return reply
        try:
            problem = problem_from(msgspec.json.decode(reply.data))
        except _UNREADABLE:
            problem = self.not_whicharm(reply.status)
        if isinstance(problem, NoAnswer):
            with suppress(exceptions.InvalidHeader):
                problem.retry_after_seconds = urllib3.Retry().get_retry_after(reply) or 0.0
        raise problem

    @contextmanager
    def _as_problems(self) -> Iterator[None]:
        try:
            yield
        except exceptions.NewConnectionError as error:
            raise NoAnswer(503, "unreachable", f"Nothing answers at {self._url}.") from error
        except exceptions.TimeoutError as error:
            raise self.timed_out() from error
        except exceptions.HTTPError as error:
            raise NoAnswer(502, "connection_failed", f"The call to {self._url} failed: {error}") from error

    def timed_out(self) -> NoAnswer:
        return NoAnswer(504, "timeout", f"{self._url} did not answer in time.")

    def not_whicharm(self, status: int) -> Problem:
        detail = f"{self._url} answered {status}, and not as Whicharm does."
        # Some proxies answer 404 while they have no service to pass a call to.
        return (NoAnswer if status == 404 else _problem_type(status))(status, "not_whicharm", detail)


def _plain(value: Any) -> object:
    """Converts NumPy and pandas values, and subclasses of `str`, to built-in types for JSON."""
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "tolist") and type(plain := value.tolist()) is not type(value):
        return plain
    raise TypeError(f"{type(value).__name__} is no JSON type")


def encode(body: object) -> bytes:
    try:
        plain = msgspec.to_builtins(body, builtin_types=[Decimal], enc_hook=_plain)
        # msgspec's own encoder would send NaN as null, which means something else.
        return json.dumps(plain, allow_nan=False, ensure_ascii=False, default=float).encode()
    except Exception as error:  # a value's own `tolist` may raise anything
        raise Problem(400, "invalid_json", f"This cannot be sent as JSON: {error}.") from None
