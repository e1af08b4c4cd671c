"""Groups the decision calls that are waiting, so that they share one round trip to Redis.

The handler runs on the event loop. While it waits for Redis, further calls pile up in the sockets. Large
batches are delayed while the history writer is behind (backpressure), since they can outrun any database.
"""

import asyncio
import logging
import re
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Literal

from msgspec import Struct, field

from whicharm.live.calls import Claim, Work
from whicharm.live.confirming import Confirmer
from whicharm.problems import internal_error
from whicharm.web.api.handler import AdmittedCall, Core, DecisionHandler
from whicharm.web.messages import Reply
from whicharm.writer.shards import Shards

_POLL_SECONDS = 0.05
# About half a second of the writer's work.
_BEHIND_BYTES = 2_000_000
_MAX_DELAY_SECONDS = 1.0
# A writer that has stored nothing for this long is down, and decisions must go on without it.
_STALLED_SECONDS = 3.0

log = logging.getLogger(__name__)

Claims = Collection[Claim]
Deliver = Callable[[Reply], None]
# Each lane has its own queue, so that no quick call waits behind a line of slow ones.
Lane = Literal["quick", "slow", "large", "overloaded"]

# The limit for one queue. Beyond it, waiting would cost a caller more than a fallback does.
MAX_WAITING_BYTES = 4 * 1024 * 1024
_SLOW_BYTES = 4096
# A larger batch is subject to backpressure. The Python client extends its timeout to match.
_LARGE_ITEMS = 100
# A quote inside a string is escaped, so JSON in a user id does not match.
_OBJECT_START = re.compile(rb'\{\s*"')
# Keeps one script call short, and within the values that Lua can unpack.
_BYTES_AT_ONCE = 32 * 1024
# The cost of a call, added to the size of its body. Evaluating all flags reads every experiment.
_CALL_BYTES: dict[Core, int] = {
    "choose": 100,
    "reward": 100,
    "expose": 100,
    "identify": 500,
    "all_flags": 4096,
}
_QUIET_TURNS = 3  # counted in turns of the loop, since a timer would add latency


class Backpressure:
    """Decides whether large batches should wait because the writer is behind in copying events to SQL."""

    def __init__(self, shards: Shards, seconds: Callable[[], float] = time.monotonic) -> None:
        self._seconds = seconds
        self._shards = shards
        self._polled_at = self._progressed_at = 0.0
        self._backlog_bytes = 0

    def holds_back(self, arrived_at: float) -> bool:
        now = self._seconds()
        if now - self._polled_at >= _POLL_SECONDS:
            before, self._polled_at = self._backlog_bytes, now
            self._backlog_bytes = self._shards.backlog_bytes()
            if self._backlog_bytes < max(before, _BEHIND_BYTES):
                self._progressed_at = now
        is_behind = self._backlog_bytes >= _BEHIND_BYTES and now - self._progressed_at < _STALLED_SECONDS
        return is_behind and now - arrived_at < _MAX_DELAY_SECONDS


class _Waiting(Struct, frozen=True):
    call: AdmittedCall
    body: bytes
    deliver: Deliver
    size: int
    arrived_at: float


class _Queue(Struct):
    lane: Lane
    calls: deque[_Waiting] = field(default_factory=deque)
    size: int = 0
    is_scheduled: bool = False


class Coalescer:
    def __init__(self, handler: DecisionHandler, confirmer: Confirmer, backpressure: Backpressure) -> None:
        self._handler = handler
        self._confirmer = confirmer
        self._backpressure = backpressure
        self._queues: dict[tuple[Core, bool, Lane], _Queue] = {}
        self.answered_at = 0.0

    def submit(self, call: AdmittedCall, body: bytes, deliver: Deliver) -> None:
        if (queue := self._queue(call, _lane(call, body))).size >= MAX_WAITING_BYTES:
            queue = self._queue(call, "overloaded")
        size = len(body) + _CALL_BYTES[call.route.core]
        queue.calls.append(_Waiting(call, body, deliver, size, time.monotonic()))
        queue.size += size
        if not queue.is_scheduled:
            queue.is_scheduled = True
            asyncio.get_running_loop().call_soon(self._gather, queue, 0, 0)

    def _queue(self, call: AdmittedCall, lane: Lane) -> _Queue:
        key = call.route.core, call.caller.role == "public", lane
        return self._queues.get(key) or self._queues.setdefault(key, _Queue(lane))

    def _gather(self, queue: _Queue, seen_bytes: int, quiet_turns: int) -> None:
        """Polls the queue until it is full or has stopped growing, then answers a group of its calls.

        The queue of large batches also waits while there is backpressure.
        `seen_bytes` is the queue's size at the last poll, and `quiet_turns` counts polls without growth.
        """
        loop = asyncio.get_running_loop()
        quiet_turns = quiet_turns + 1 if queue.size == seen_bytes else 0
        if quiet_turns < _QUIET_TURNS and queue.size < _BYTES_AT_ONCE:
            loop.call_soon(self._gather, queue, queue.size, quiet_turns)
        elif queue.lane == "large" and self._backpressure.holds_back(queue.calls[0].arrived_at):
            loop.call_later(_POLL_SECONDS, self._gather, queue, 0, 0)
        else:
            group: list[_Waiting] = []
            room = _BYTES_AT_ONCE
            while queue.calls and (not group or queue.calls[0].size <= room):
                group.append(waiting := queue.calls.popleft())
                room -= waiting.size
                queue.size -= waiting.size
            calls = [(each.call, each.body) for each in group]
            self._resume(self._handler.answer(calls, queue.lane == "overloaded"), None, group, queue)

    def _resume(
        self, work: Work[list[Reply]], sent: Claims | None, group: list[_Waiting], queue: _Queue | None
    ) -> None:
        """Advances the handler's generator with `sent`, the confirmed claims. At its end, delivers replies.

        The next group in `queue` may start once this group has finished, or is waiting for replicas.
        """
        loop = asyncio.get_running_loop()
        try:
            claims = next(work) if sent is None else work.send(sent)
        except StopIteration as finished:
            self._deliver(group, finished.value)
        except Exception:
            log.exception("A decision failed")
            heads = [waiting.call.head for waiting in group]
            self._deliver(group, [self._handler.refuse(head, internal_error()) for head in heads])
        else:
            if not claims:
                loop.call_soon(self._resume, work, (), group, queue)
                return
            self._await_confirmation(claims, lambda confirmed: self._resume(work, confirmed, group, None))
        if queue and queue.calls:
            loop.call_soon(self._gather, queue, 0, 0)
        elif queue:
            queue.is_scheduled = False

    def _await_confirmation(self, claims: Claims, resume: Callable[[Claims], None]) -> None:
        loop, is_settled = asyncio.get_running_loop(), False

        def settle() -> None:
            nonlocal is_settled
            if not is_settled:
                is_settled = True
                timer.cancel()
                resume(confirmation.confirmed)

        def call_back() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(settle)

        confirmation = self._confirmer.start_confirming(claims, call_back)
        timer = loop.call_later(confirmation.seconds, settle)

    def _deliver(self, group: list[_Waiting], replies: list[Reply]) -> None:
        self.answered_at = time.monotonic()
        for waiting, reply in zip(group, replies, strict=True):
            waiting.deliver(reply)


def _lane(call: AdmittedCall, body: bytes) -> Lane:
    """Picks a call's queue by guessing its cost from the raw body, which is not parsed yet."""
    if call.route.is_batch and len(_OBJECT_START.findall(body)) > _LARGE_ITEMS:
        return "large"
    return "slow" if len(body) > _SLOW_BYTES or b"eligible" in body else "quick"
