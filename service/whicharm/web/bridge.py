"""Runs Flask in threads behind the event loop, without letting it starve the decisions there."""

import asyncio
import io
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from a2wsgi.wsgi import build_environ
from flask import Flask
from werkzeug.test import run_wsgi_app

T = TypeVar("T")
Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_THREADS = 8
MAX_WAITING = 256
# Threads share the interpreter with the loop. While decisions flow, long work gets about this share of it.
_SHARE = 0.125
_FLOWING_SECONDS = 0.05
_LONG_WORK_SECONDS = 0.002


def encoded(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in headers]


class Bridge:
    def __init__(self, app: Flask, decided_at: Callable[[], float]) -> None:
        self._app = app
        self._threads = ThreadPoolExecutor(_THREADS)
        self._rested_at = 0.0
        self.waiting = 0
        self._decided_at = decided_at

    async def serve(self, scope: Any, body: bytes, receive: Receive, send: Send) -> None:
        """A thread is held for one chunk at a time, so a slow reader holds none."""
        environ: Any = build_environ(scope, io.BytesIO(body))  # type: ignore[arg-type]
        environ["CONTENT_LENGTH"] = str(len(body))
        environ.pop("HTTP_TRANSFER_ENCODING", None)
        chunks, status, headers = await self._work(lambda: run_wsgi_app(self._app, environ))
        await send({"type": "http.response.start", "status": int(status[:3]), "headers": encoded(headers)})
        if "Content-Length" in headers:
            await send({"type": "http.response.body", "body": b"".join(chunks)})
        else:
            await self._stream(iter(chunks), receive, send)

    async def _stream(self, chunks: Iterator[bytes], receive: Receive, send: Send) -> None:
        gone = asyncio.ensure_future(receive())
        try:
            while not gone.done() and (chunk := await self._work(lambda: next(chunks, None))) is not None:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            gone.cancel()

    async def _work(self, work: Callable[[], T]) -> T:
        def timed() -> tuple[T, float]:
            started = time.thread_time()
            return work(), time.thread_time() - started

        began = time.perf_counter()
        self.waiting += 1
        try:
            result, seconds = await asyncio.get_running_loop().run_in_executor(self._threads, timed)
            if seconds > _LONG_WORK_SECONDS and self._decided_at() > began - _FLOWING_SECONDS:
                self._rested_at = max(self._rested_at, time.monotonic()) + min(seconds * (1 / _SHARE - 1), 1)
                await asyncio.sleep(self._rested_at - time.monotonic())
        finally:
            self.waiting -= 1
        return result
