"""A WSGI gateway that runs Flask in threads, throttled so as not to starve decisions on the event loop.

A thread is held only while it produces one chunk of a reply, so a slow client ties up no thread.
"""

import asyncio
import io
import logging
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from flask import Flask

from whicharm.problems import internal_error, overloaded
from whicharm.web.messages import Head, Headers

log = logging.getLogger(__name__)

T = TypeVar("T")

_THREADS = 8
MAX_WAITING = 256
# Threads share the GIL with the loop. While it serves decisions, slow GETs get about this share of time.
_SHARE = 0.125
_FLOWING_SECONDS = 0.05
_LONG_WORK_SECONDS = 0.002


class StreamedReply(NamedTuple):
    status: int
    headers: Headers
    length: int | None
    chunks: AsyncIterator[bytes]


class WsgiThreads:
    def __init__(self, app: Flask, decided_at: Callable[[], float]) -> None:
        self._app = app
        self._threads = ThreadPoolExecutor(_THREADS)
        # A slot stays taken while its work is throttled, so that few finished replies wait in memory.
        self._slots = asyncio.Semaphore(_THREADS)
        self._waiting = 0
        self._throttled_until = 0.0
        self._decided_at = decided_at

    async def ask(self, head: Head, body: bytes) -> StreamedReply:
        if self._waiting >= MAX_WAITING:
            raise overloaded()
        try:
            # Only reads are throttled, since callers poll them. A change is answered at once.
            call = self._work(lambda: self._call(head, body), may_pause=head.method in ("GET", "HEAD"))
            status, headers, length, chunks = await call
        except Exception:
            log.exception("A request failed")
            raise internal_error() from None
        return StreamedReply(status, headers, length, self._stream(chunks))

    def _call(self, head: Head, body: bytes) -> tuple[int, Headers, int | None, Iterable[bytes]]:
        """Returns Flask's status, headers, length and body. A body of known length is read in full."""
        started: list[Any] = []
        chunks = self._app(_environ(head, body), lambda *start: started.extend(start))  # type: ignore[arg-type]
        status = int(started[0][:3])
        headers = tuple((name, value) for name, value in started[1] if name not in ("Content-Length", "Date"))
        if (length := dict(started[1]).get("Content-Length")) is None and status not in (204, 304):
            return status, headers, None, chunks
        try:
            return status, headers, int(length or 0), [b"".join(chunks)]
        finally:
            _close(chunks)

    async def _stream(self, chunks: Iterable[bytes]) -> AsyncIterator[bytes]:
        if isinstance(chunks, list):
            yield chunks.pop()
            return
        remaining = iter(chunks)
        while (chunk := await self._work(lambda: next(remaining, None))) is not None:
            yield chunk
        _close(chunks)

    async def _work(self, work: Callable[[], T], may_pause: bool = True) -> T:
        """Runs `work` in a thread. With `may_pause`, sleeps after heavy work if decisions are coming in."""

        def timed() -> tuple[T, float]:
            started = time.thread_time()
            return work(), time.thread_time() - started

        began = time.monotonic()
        self._waiting += 1
        try:
            async with self._slots:
                result, seconds = await asyncio.get_running_loop().run_in_executor(self._threads, timed)
                are_flowing = self._decided_at() > began - _FLOWING_SECONDS
                if may_pause and seconds > _LONG_WORK_SECONDS and are_flowing:
                    pause = min(seconds * (1 / _SHARE - 1), 1)
                    self._throttled_until = max(self._throttled_until, time.monotonic()) + pause
                    await asyncio.sleep(self._throttled_until - time.monotonic())
        finally:
            self._waiting -= 1
        return result


def _close(chunks: Iterable[bytes]) -> None:
    if close := getattr(chunks, "close", None):
        close()


def _environ(head: Head, body: bytes) -> dict[str, Any]:
    # Names with an underscore are dropped: in WSGI they could pass for a header that a proxy has set.
    headers = {
        f"HTTP_{name.decode('latin-1').upper().replace('-', '_')}": value.decode("latin-1")
        for name, value in head.headers.items()
        if b"_" not in name and name not in (b"content-length", b"content-type", b"transfer-encoding")
    }
    return headers | {
        "REQUEST_METHOD": head.method,
        "SCRIPT_NAME": "",
        "PATH_INFO": head.path.encode().decode("latin-1"),
        "QUERY_STRING": head.query.decode("latin-1"),
        "CONTENT_TYPE": head.header(b"content-type"),
        "CONTENT_LENGTH": str(len(body)),
        "REMOTE_ADDR": head.peer,
        "SERVER_NAME": "localhost",
        "SERVER_PORT": "80",
        "SERVER_PROTOCOL": "HTTP/1.1",
        "wsgi.version": (1, 0),
        # Trusting this header is safe: it changes only the links in pages, and makes the cookie stricter.
        "wsgi.url_scheme": "https" if head.header(b"x-forwarded-proto") == "https" else "http",
        "wsgi.input": io.BytesIO(body),
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": True,
        "wsgi.run_once": False,
    }
