"""Joins the calls that an event loop's tasks make together into one batch."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from .sending import SMALL_BATCH

Request = TypeVar("Request")
Result = TypeVar("Result")


class Gatherer(Generic[Request, Result]):
    def __init__(self, send: Callable[[list[Request]], Awaitable[list[Result]]]) -> None:
        self._send = send
        # By loop, since one client may serve several threads' loops.
        self._waiting: dict[asyncio.AbstractEventLoop, list[tuple[Request, asyncio.Future[Result]]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly

    async def call(self, request: Request) -> Result:
        loop = asyncio.get_running_loop()
        if loop not in self._waiting:
            self._waiting[loop] = []
            loop.call_soon(self._start, loop)
        future: asyncio.Future[Result] = loop.create_future()
        self._waiting[loop].append((request, future))
        return await future

    def _start(self, loop: asyncio.AbstractEventLoop) -> None:
        calls = [(request, future) for request, future in self._waiting.pop(loop) if not future.cancelled()]
        for start in range(0, len(calls), SMALL_BATCH):
            task = loop.create_task(self._answer(calls[start : start + SMALL_BATCH]))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _answer(self, calls: list[tuple[Request, asyncio.Future[Result]]]) -> None:
        try:
            results = await self._send([request for request, _ in calls])
        except Exception as error:
            for _, future in calls:
                if not future.done():
                    future.set_exception(error)
            return
        for (_, future), result in zip(calls, results, strict=True):
            if not future.done():
                future.set_result(result)
