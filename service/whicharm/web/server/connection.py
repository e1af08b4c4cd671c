"""One HTTP/1.1 connection: it takes one request at a time, within limits on time and memory."""

import asyncio
import logging
import math
import socket
import struct
import time
from collections.abc import AsyncIterator, Iterable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import Any, NamedTuple

from whicharm.problems import Problem, overloaded
from whicharm.web.messages import Headers, Reply, too_large
from whicharm.web.server.parsing import HttpRequest, RequestReader
from whicharm.web.server.routing import Admission, Router
from whicharm.web.server.wsgi import StreamedReply

log = logging.getLogger(__name__)

# How long a stopping worker keeps an idle connection. Closing one at once could cross a request on its way.
STOPPING_IDLE_SECONDS = 2
_STOPPING_TICK_SECONDS = 0.02
# The time that a request has to arrive in full, and that a caller has to read each piece of a reply.
PATIENCE_SECONDS = 30
# After a refusal, the rest of the request is read and dropped for this long. A reset could lose the reply.
_LINGER_SECONDS = 10
# A connection may always buffer FREE_BYTES. Larger buffers count against SHARE_BYTES, a budget for each role.
FREE_BYTES = 8 * 1024
SHARE_BYTES = 32 * 1024 * 1024
# The parser gets this much at once, so that it never runs far into pipelined requests.
_FEED_BYTES = 4096
_WRITE_BYTES = 256 * 1024
_MAX_CACHED_HEADS = 256


class _CachedHead(NamedTuple):
    """A decision request's head, already parsed and admitted."""

    request: HttpRequest
    admission: Admission
    body_bytes: int


class Connections:
    """A worker's open connections, and the memory that they hold."""

    def __init__(self, router: Router, idle_seconds: float) -> None:
        self.router = router
        self.idle_seconds = idle_seconds
        self.open: set[HttpConnection] = set()
        # By role, so that callers with a public key, or none, cannot take the memory of the others.
        self.held_bytes: dict[str | None, int] = {}
        self.is_stopping = False
        # Keyed by peer and raw head, since an application sends the same few heads over and over.
        self.head_cache: dict[tuple[str, bytes], _CachedHead] = {}

    def __call__(self) -> "HttpConnection":
        return HttpConnection(self)

    def expire(self) -> None:
        now = time.monotonic()
        for connection in [connection for connection in self.open if connection.deadline < now]:
            connection.expire()

    async def wind_down(self) -> None:
        """Prepares to stop: returns once every connection has had its last reply or idled out."""
        self.is_stopping, self.idle_seconds = True, min(self.idle_seconds, STOPPING_IDLE_SECONDS)
        for connection in self.open:
            if connection.is_idle:
                connection.deadline = min(connection.deadline, time.monotonic() + self.idle_seconds)
        # The pause comes first, since a connection that was just accepted may not be listed yet.
        await asyncio.sleep(_STOPPING_TICK_SECONDS)
        while not all(connection.is_closing for connection in self.open):
            self.expire()
            await asyncio.sleep(_STOPPING_TICK_SECONDS)


class HttpConnection(asyncio.Protocol):
    def __init__(self, shared: Connections) -> None:
        self._shared = shared
        self._router = shared.router
        self._unparsed = b""
        self._parsed_to = 0
        self._single_read: tuple[bytes, int] | None = None  # (head, body length) of a request in one read
        self._admission: Admission | None = None  # of the oldest unanswered request
        self._is_dropping_body = False  # that request was refused before its body was read
        self._is_busy = False  # preparing or sending a reply
        self.is_closing = self._has_eof = False
        self._received_bytes = self._held_bytes = 0
        self._role: str | None = None
        self._task: asyncio.Task[None] | None = None
        self._drained: asyncio.Future[None] | None = None  # set while written bytes are still unsent
        self._began_at: float | None = None  # when the incoming request's first bytes came
        self.deadline = time.monotonic() + shared.idle_seconds

    @property
    def is_idle(self) -> bool:
        return not (self.is_closing or self._is_busy or self._began_at)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        # With no buffer allowed, `pause_writing` is called as soon as the socket refuses a byte.
        transport.set_write_buffer_limits(0)
        self._peer: str = (transport.get_extra_info("peername") or ("",))[0]
        self._reader = RequestReader(self._peer)
        self._shared.open.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._shared.open.discard(self)
        self._forget_requests()
        if self._task:
            self._task.cancel()
        # A request that waits for its answer still takes memory.
        if self._task or not self._is_busy:
            self._hold(0)

    def data_received(self, data: bytes) -> None:
        if self.is_closing:
            return
        self._single_read = None
        if not (self._is_busy or self._reader.requests) and len(data) <= _FEED_BYTES:
            head, _, body = data.partition(b"\r\n\r\n")
            if (cached := self._shared.head_cache.get((self._peer, head))) and len(body) == cached.body_bytes:
                self._role = cached.admission.role
                self._dispatch(cached.request, cached.admission, body)
                return
            self._single_read = head, len(body)
        self._unparsed, self._parsed_to = self._unparsed[self._parsed_to :] + data, 0
        self._received_bytes += len(data)
        if not self._is_busy:
            self._advance()
        elif self._hold(self._held_bytes + len(data)):
            self._transport.pause_reading()
        else:
            self._transport.abort()

    def eof_received(self) -> bool:
        """Keeps a half-closed connection open while a reply is due."""
        self._has_eof = True
        return self._is_busy

    def pause_writing(self) -> None:
        self._drained = asyncio.get_running_loop().create_future()

    def resume_writing(self) -> None:
        if self._drained and not self._drained.done():
            self._drained.set_result(None)
        self._drained = None

    def expire(self) -> None:
        if self._is_busy or self.is_closing:
            self._transport.abort()
        elif self._reader.requests and not self._is_dropping_body:
            detail = f"The request did not arrive within {PATIENCE_SECONDS} seconds."
            self._refuse(self._reader.requests[0], Problem(408, "request_timeout", detail))
        else:
            self._transport.close()

    def _advance(self) -> None:
        """Parses buffered bytes until a request is being answered, or more bytes are needed."""
        requests, self._is_busy = self._reader.requests, False
        if self.is_closing:
            self._hold(0)
        while not (self._is_busy or self.is_closing):
            if requests and self._act_on(requests[0]):
                continue
            if self._parsed_to >= len(self._unparsed):
                self._await_more()
                return
            self._parsed_to += _FEED_BYTES
            self._reader.feed(self._unparsed[self._parsed_to - _FEED_BYTES : self._parsed_to])

    def _act_on(self, request: HttpRequest) -> bool:
        """Admits, dispatches or refuses a request. Returns False if more of its bytes must arrive first."""
        if self._is_dropping_body:
            request.body.clear()
            self._received_bytes = 0
            if request.problem:
                self._close()
            elif request.is_complete:
                self._reader.requests.popleft()
                self._is_dropping_body, self._began_at = False, None
                self.deadline = time.monotonic() + self._shared.idle_seconds
            return request.is_complete or self.is_closing
        if request.problem:
            self._refuse(request, request.problem)
        elif request.head is None:
            return False
        elif self._admission is None:
            self._admit(request)
        elif len(request.body) > self._admission.limit_bytes:
            self._refuse(request, too_large(self._admission.limit_bytes))
        elif not request.is_complete:
            return False
        elif self._hold(self._received_bytes):
            self._cache_head(request, self._admission)
            body, request.body = bytes(request.body), bytearray()
            self._dispatch(self._reader.requests.popleft(), self._admission, body)
        else:
            self._refuse(request, overloaded())
        return True

    def _admit(self, request: HttpRequest) -> None:
        assert request.head
        declared_bytes = request.declared_bytes
        admitted = self._router.admit(request.head, declared_bytes)
        expects_100 = not request.is_complete and b"expect" in request.headers and request.version == "1.1"
        if isinstance(admitted, Admission):
            if admitted.role != self._role:
                self._hold(0)
            self._admission, self._role = admitted, admitted.role
            if expects_100:
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            return
        # A short body is read and dropped, so that the connection can be kept.
        self._is_dropping_body, self._single_read = True, None
        request.is_last |= not request.is_complete and (
            expects_100 or declared_bytes is None or declared_bytes > FREE_BYTES
        )
        self._send(request, admitted)

    def _cache_head(self, request: HttpRequest, admission: Admission) -> None:
        read, self._single_read = self._single_read, None
        cache = self._shared.head_cache
        if read and admission.call and read[1] == request.declared_bytes:
            if len(cache) >= _MAX_CACHED_HEADS:
                cache.clear()
            cache[self._peer, read[0]] = _CachedHead(request, admission, read[1])

    def _dispatch(self, request: HttpRequest, admission: Admission, body: bytes) -> None:
        self._is_busy, self._admission, self._began_at, self.deadline = True, None, None, math.inf
        self._router.dispatch(admission, body, lambda reply: self._send(request, reply))

    def _await_more(self) -> None:
        self._unparsed, self._parsed_to, requests = b"", 0, self._reader.requests
        if self._has_eof:
            self._close()
        elif requests and not self._hold(self._received_bytes):
            self._refuse(requests[0], overloaded())
        else:
            if requests and self._began_at is None:
                self._began_at = time.monotonic()
                self.deadline = self._began_at + PATIENCE_SECONDS
            self._transport.resume_reading()

    def _refuse(self, request: HttpRequest, problem: Problem) -> None:
        request.is_last = True
        self._send(request, self._router.refuse(request.head, problem))

    def _send(self, request: HttpRequest, reply: Reply | StreamedReply) -> None:
        self._is_busy = True
        if self._transport.is_closing():
            self._hold(0)
            return
        request.is_last |= self._shared.is_stopping or request.version != "1.1"
        if isinstance(reply, Reply) and isinstance(reply.body, bytes) and len(reply.body) <= _WRITE_BYTES:
            self._transport.write(_head(request, reply, len(reply.body)) + _unless_head(request, reply.body))
            if self._drained is None:
                self._finish(request)
                return
            sending = self._drain(len(reply.body))
        else:
            sending = self._send_in_pieces(request, reply)
        self._task = asyncio.create_task(sending)
        self._task.add_done_callback(lambda task: self._sent(request, task))

    async def _send_in_pieces(self, request: HttpRequest, reply: Reply | StreamedReply) -> None:
        length = reply.length if isinstance(reply, StreamedReply) else len(reply.body)
        is_chunked = length is None and request.version == "1.1"
        # Under HTTP/1.0, as from nginx by default, a reply of unknown length ends where the connection does.
        # So until it is complete, any close (even a crash) must be a reset, or a cut reply would look whole.
        self._reset_on_close(length is None and not is_chunked)
        self._transport.write(_head(request, reply, length))
        async for piece, held_bytes in _pieces(reply):
            if piece := _unless_head(request, piece):
                self._transport.write(b"%x\r\n%b\r\n" % (len(piece), piece) if is_chunked else piece)
                await self._drain(held_bytes)
        if is_chunked:
            self._transport.write(_unless_head(request, b"0\r\n\r\n"))
        await self._drain(0)
        self._reset_on_close(False)

    async def _drain(self, held_bytes: int) -> None:
        """Waits until the socket has taken all writes, counting the reply's `held_bytes` in the budget."""
        if self._drained:
            if not self._hold(held_bytes + len(self._unparsed)):
                raise ConnectionAbortedError
            self.deadline = time.monotonic() + PATIENCE_SECONDS
            await self._drained
            self.deadline = math.inf
        await asyncio.sleep(0)

    def _sent(self, request: HttpRequest, task: "asyncio.Task[None]") -> None:
        self._task = None
        if not task.cancelled() and task.exception() is None:
            self._finish(request)
            return
        if not task.cancelled() and not isinstance(task.exception(), ConnectionError):
            log.warning("A reply was cut short", exc_info=task.exception())
        self._hold(0)
        self._transport.abort()

    def _finish(self, request: HttpRequest) -> None:
        self._received_bytes = max(0, len(self._unparsed) - self._parsed_to)
        self._hold(self._received_bytes)
        if self._began_at:
            self.deadline = self._began_at + PATIENCE_SECONDS
        else:
            self.deadline = time.monotonic() + self._shared.idle_seconds
        if request.is_last:
            self._close()
        elif self._received_bytes or self._reader.requests or self._has_eof:
            # Pipelined requests are taken one per loop turn, so that they cannot starve other connections.
            asyncio.get_running_loop().call_soon(self._advance)
        else:
            self._is_busy, self._unparsed, self._parsed_to = False, b"", 0
            self._transport.resume_reading()

    def _close(self) -> None:
        may_send_more = (self._reader.requests or self._received_bytes) and not self._has_eof
        self._forget_requests()
        self._hold(0)
        self._is_busy, self.deadline = False, time.monotonic() + _LINGER_SECONDS
        if may_send_more and not self._transport.is_closing():
            self._transport.write_eof()
            self._transport.resume_reading()
        else:
            self._transport.close()

    def _forget_requests(self) -> None:
        for request in self._reader.requests:
            request.body.clear()
        self._reader.requests.clear()
        self._unparsed, self.is_closing = b"", True

    def _hold(self, held_bytes: int) -> bool:
        """Charges this connection's buffer to the budget shared by callers of one role, such as admin.

        A buffer of up to FREE_BYTES counts as 0. Returns False if it grew, the role's total is now over
        SHARE_BYTES, and other connections hold part of that total. The bytes are recorded either way.
        """
        if held_bytes <= FREE_BYTES:
            if not self._held_bytes:
                return True
            held_bytes = 0
        shares = self._shared.held_bytes
        others = shares.get(self._role, 0) - self._held_bytes
        is_growing = held_bytes > self._held_bytes
        self._held_bytes, shares[self._role] = held_bytes, others + held_bytes
        return not (is_growing and others and others + held_bytes > SHARE_BYTES)

    def _reset_on_close(self, is_on: bool) -> None:
        linger = struct.pack("ii", is_on, 0)
        self._transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


async def _pieces(reply: Reply | StreamedReply) -> AsyncIterator[tuple[bytes, int]]:
    """Yields a reply's body as pairs: a piece to write, and the bytes that the reply then holds in memory."""
    if isinstance(reply, StreamedReply):
        async for chunk in reply.chunks:
            for piece in _cut(chunk):
                yield piece, len(chunk)
    elif isinstance(reply.body, bytes):
        for piece in _cut(reply.body):
            yield piece, len(reply.body)
    else:
        for piece in reply.body:
            yield piece, reply.body.held_bytes


def _cut(data: bytes) -> Iterable[bytes]:
    return (data[start : start + _WRITE_BYTES] for start in range(0, len(data), _WRITE_BYTES))


def _unless_head(request: HttpRequest, data: bytes) -> bytes:
    return b"" if request.head and request.head.method == "HEAD" else data


def _head(request: HttpRequest, reply: Reply | StreamedReply, length: int | None) -> bytes:
    if reply.status in (204, 304):
        framing = b""
    elif length is None:
        framing = b"Transfer-Encoding: chunked\r\n" if request.version == "1.1" else b""
    else:
        framing = b"Content-Length: %d\r\n" % length
    closing = b"Connection: close\r\n\r\n" if request.is_last else b"\r\n"
    return _lines(reply.status, reply.headers, int(time.time())) + framing + closing


@lru_cache(maxsize=64)
def _lines(status: int, headers: Headers, second: int) -> bytes:
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", f"Date: {formatdate(second, usegmt=True)}"]
    return "\r\n".join([*lines, *map(": ".join, headers), ""]).encode("latin-1")
