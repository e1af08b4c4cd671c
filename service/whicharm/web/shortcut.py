"""Serves a connection straight from its socket, for as long as it sends only plain /choose and /reward calls.

ASGI's tasks and messages cost more than a decision does. At the first request of any other shape, the
connection and its unread bytes go to gunicorn's protocol for good.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import Any

from gunicorn_h1c import IncompleteError, ParseError, parse_request

from whicharm.web.lane import Headers, Lane, Route

_MAX_HEAD_BYTES = _MAX_BODY_BYTES = 8192
# Any of these changes how a message is framed or what follows it.
_UNUSUAL = {b"transfer-encoding", b"expect", b"upgrade"}


class Shortcuts:
    """What a worker's connections share."""

    def __init__(self, lane: Lane, successor: Callable[[], asyncio.Protocol], idle_seconds: float) -> None:
        self.lane = lane
        self.successor = successor
        self.idle_seconds = idle_seconds
        self.open: set[Shortcut] = set()
        self.stopping = False
        # A caller sends the same few heads over and over.
        self.plan = lru_cache(maxsize=1024)(self._plan)

    def __call__(self) -> "Shortcut":
        return Shortcut(self)

    def wind_down(self) -> bool:
        """Has each connection end with its next answer, and says whether any is amid a request."""
        self.stopping = True
        return any(connection.busy for connection in self.open)

    def _plan(self, head: bytes) -> tuple[Route, int] | None:
        """The route and the body's length, if this is a plain call."""
        try:
            parsed = parse_request(head)
        except (ParseError, IncompleteError):
            return None
        headers = {name.lower(): value.strip() for name, value in parsed["headers"]}
        length = headers.get(b"content-length", b"")
        plain = (
            (parsed["minor_version"], parsed["consumed"], len(headers))
            == (1, len(head), len(parsed["headers"]))
            and headers.get(b"connection", b"keep-alive").lower() == b"keep-alive"
            and not headers.keys() & _UNUSUAL
            and length.isdigit()
            and len(length) < 5
            and int(length) <= _MAX_BODY_BYTES
        )
        route = self.lane.route(parsed["method"].decode("latin-1"), parsed["path"].decode("latin-1"), headers)
        return (route, int(length)) if plain and route and not route.is_batch else None


class Shortcut(asyncio.Protocol):
    def __init__(self, shared: Shortcuts) -> None:
        self._shared = shared
        self._buffer = b""
        self._route: Route | None = None  # of the request being answered
        self._started = time.perf_counter()
        self._last = False

    @property
    def busy(self) -> bool:
        return bool(self._route or self._buffer)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._shared.open.add(self)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._shared.open.discard(self)
        self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        if self._route is None:
            self._next()
        else:
            self._transport.pause_reading()

    def eof_received(self) -> bool:
        """A caller that has closed its half still gets its answer."""
        self._last = True
        return self._route is not None

    def pause_writing(self) -> None:
        """It has sent hundreds of requests without reading an answer."""
        self._transport.abort()

    def _next(self) -> None:
        buffer = self._buffer
        body_at = buffer.find(b"\r\n\r\n", 0, _MAX_HEAD_BYTES) + 4
        if body_at == 3:
            if len(buffer) >= _MAX_HEAD_BYTES or not buffer[:1].isalpha() or b"\n\n" in buffer:
                self._hand_over()
            return
        if (plan := self._shared.plan(buffer[:body_at])) is None:
            self._hand_over()
            return
        route, end = plan[0], body_at + plan[1]
        if len(buffer) < end:
            return
        if (requests := route.requests(buffer[body_at:end])) is None:
            self._hand_over()
            return
        self._buffer, self._route, self._started = buffer[end:], route, time.perf_counter()
        route.coalescer.submit(requests, self._answer)

    def _answer(self, answers: Sequence[Any]) -> None:
        assert self._route
        status, headers, body = self._shared.lane.reply(self._route, answers, self._started)
        self._route = None
        if self._transport.is_closing():
            return
        if last := self._last or self._shared.stopping:
            headers += (("Connection", "close"),)
        self._transport.write(b"%b%d\r\n\r\n%b" % (_head(status, headers, int(time.time())), len(body), body))
        if last:
            self._transport.close()
        elif self._buffer and not self._transport.is_closing():
            self._transport.resume_reading()
            self._next()

    def _hand_over(self) -> None:
        self.connection_lost(None)
        successor = self._shared.successor()
        self._transport.set_protocol(successor)
        successor.connection_made(self._transport)
        successor.data_received(self._buffer)

    def _watch(self) -> None:
        """Closes a connection that is idle, or that never finishes its request."""
        left = self._started + self._shared.idle_seconds - time.perf_counter()
        self._timer = asyncio.get_running_loop().call_later(max(left, 1), self._watch)
        if left <= 0 and self._route is None:
            self._transport.close()


@lru_cache(maxsize=16)
def _head(status: int, headers: Headers, second: int) -> bytes:
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", f"Date: {formatdate(second, usegmt=True)}"]
    return "\r\n".join(
        [*lines, *(f"{name}: {value}" for name, value in headers), "Content-Length: "]
    ).encode()
