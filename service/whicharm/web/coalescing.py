"""Turns the requests that are waiting into one call of the batch core."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from whicharm.web.replies import as_problem

Core = Callable[[list[Any]], Sequence[Any]]
Deliver = Callable[[Sequence[Any]], object]

# About half a second of work. Past it, waiting would cost a caller more than a fallback does.
MAX_WAITING = 50_000
# Keeps one script call short, and within the values that Lua can unpack.
_ITEMS_A_CALL = 1000
_QUIET_TURNS = 3


class Coalescer:
    """The core runs on the event loop. While it waits for Redis, the next batch gathers in the sockets."""

    def __init__(self, core: Core, overloaded: Core) -> None:
        self._core = core
        self._overloaded = overloaded
        self._calls: deque[tuple[list[Any], list[tuple[Deliver, int]]]] = deque()
        self._waiting = 0

    def submit(self, requests: list[Any], deliver: Deliver) -> None:
        if self._waiting >= MAX_WAITING:
            asyncio.get_running_loop().call_soon(deliver, self._overloaded(requests))
            return
        if not self._calls:
            asyncio.get_running_loop().call_soon(self._gather, 0, 0)
        if not self._calls or len(self._calls[-1][0]) + len(requests) > _ITEMS_A_CALL:
            self._calls.append(([], []))
        items, callers = self._calls[-1]
        items += requests
        callers.append((deliver, len(requests)))
        self._waiting += len(requests)

    async def answer(self, requests: list[Any]) -> Sequence[Any]:
        future: asyncio.Future[Sequence[Any]] = asyncio.get_running_loop().create_future()
        self.submit(requests, lambda answers: None if future.done() else future.set_result(answers))
        return await future

    def _gather(self, seen: int, quiet_turns: int) -> None:
        """A request takes a few turns of the loop to get here. With no timer, a lone one never waits."""
        quiet_turns = quiet_turns + 1 if self._waiting == seen else 0
        if quiet_turns < _QUIET_TURNS and self._waiting < _ITEMS_A_CALL:
            asyncio.get_running_loop().call_soon(self._gather, self._waiting, quiet_turns)
        else:
            self._flush()

    def _flush(self) -> None:
        items, callers = self._calls.popleft()
        self._waiting -= len(items)
        if self._calls:
            asyncio.get_running_loop().call_soon(self._flush)
        try:
            answers = self._core(items)
        except Exception as error:
            answers = [as_problem(error)] * len(items)
        start = 0
        for deliver, count in callers:
            deliver(answers[start : start + count])
            start += count
