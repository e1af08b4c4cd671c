"""Sends exposures and rewards from a thread, until the service has answered. Each counts once."""

import json
import threading
from collections import Counter
from functools import partial
from itertools import count
from multiprocessing.util import Finalize, is_exiting
from typing import Literal, NamedTuple

from .messages import Outcome
from .problems import NoAnswer, Problem, is_silence
from .sending import SMALL_BATCH, each_result, jittered, log, send_batch
from .transport import Transport

Kind = Literal["expose", "reward"]

_GATHER_SECONDS = 0.05
_LONGEST_WAIT_SECONDS = 5.0


class _Item(NamedTuple):
    kind: Kind
    body: bytes  # JSON


class Queue:
    """Its thread runs only while something is queued."""

    def __init__(self, transport: Transport, size: int, timeout_seconds: float) -> None:
        self._transport = transport
        self._size = size
        self._timeout_seconds = timeout_seconds
        self._changed = threading.Condition()
        self._wake = threading.Event()
        # Each with its number, until the service has answered. A repeat counts once, so it takes no room.
        self._items: dict[_Item, int] = {}
        self._numbers = count()
        self._overflow = 0
        self._is_running = False

    def add(self, kind: Kind, body: bytes) -> None:
        with self._changed:
            if (item := _Item(kind, body)) in self._items:
                return
            if len(self._items) >= self._size:
                # The first is logged at once, and the rest together after each round.
                self._overflow += 1
                _log_dropped(int(self._overflow == 1), "the queue is full.")
                return
            self._items[item] = next(self._numbers)
            was_running, self._is_running = self._is_running, True
        if not was_running:
            self._start()
        if is_exiting():  # Our turn among the exit handlers has passed.
            self.close()

    def _start(self) -> None:
        # Unlike `atexit`, this also runs as a process of `multiprocessing` ends, and never in a fork.
        at_exit = Finalize(None, self.close, exitpriority=0)
        try:
            threading.Thread(target=self._run, args=(at_exit,), name="whicharm-queue", daemon=True).start()
        except RuntimeError:  # Python is exiting, or has no thread to spare.
            self._send_round()
            self._is_running = False

    def flush(self) -> bool:
        """Returns whether all that was queued before the call has been answered in time."""
        with self._changed:
            later = next(self._numbers)
            if self._items:
                self._wake.set()
            return self._changed.wait_for(
                lambda: next(iter(self._items.values()), later) >= later, self._timeout_seconds
            )

    def close(self) -> None:
        if not self.flush():
            with self._changed:
                self._log_overflow()
                _log_dropped(len(self._items), "the service had not confirmed them by the end.")
                self._items.clear()
                self._changed.notify_all()

    def _run(self, at_exit: "Finalize[None]") -> None:
        wait_seconds, backoff_seconds = _GATHER_SECONDS, 0.0
        while True:
            if self._wake.wait(wait_seconds):
                self._wake.clear()
                backoff_seconds = min(backoff_seconds, _GATHER_SECONDS)
            if failure := self._send_round():
                if not backoff_seconds:
                    log.warning("Keeping rewards and exposures to send again: %s", failure)
                backoff_seconds = min(2 * (backoff_seconds or _GATHER_SECONDS), _LONGEST_WAIT_SECONDS)
                wait_seconds = failure.retry_after_seconds + jittered(backoff_seconds)
            else:
                wait_seconds, backoff_seconds = _GATHER_SECONDS, 0.0
            with self._changed:
                self._log_overflow()
                if not self._items:
                    self._is_running = False
                    at_exit.cancel()
                    return

    def _log_overflow(self) -> None:
        _log_dropped(self._overflow - 1, "the queue is full.")
        self._overflow = 0

    def _send_round(self) -> NoAnswer | None:
        """Tries each item once. Returns a problem that calls for another round, if there was one."""
        with self._changed:
            items = list(self._items)
        # Exposures come first, since a reward by user counts only once its decision is a trial.
        failures = self._send_all([item for item in items if item.kind == "expose"])
        if not any(map(is_silence, failures)):
            rewards = [item for item in items if item.kind == "reward"]
            if failures:
                rewards = [item for item in rewards if "decision_id" in json.loads(item.body)]
            failures += self._send_all(rewards)
        return next(iter(failures), None)

    def _send_all(self, alike: list[_Item]) -> list[NoAnswer]:
        """Goes on past one experiment's trouble, but not past a call that went unanswered."""
        failures: list[NoAnswer] = []
        for start in range(0, len(alike), SMALL_BATCH):
            failures += (kept := self._send(alike[start : start + SMALL_BATCH]))
            if any(map(is_silence, kept)):
                break
        return failures

    def _send(self, batch: list[_Item]) -> list[NoAnswer]:
        """Returns the problems of the items that are kept for another try."""
        path = f"/{batch[0].kind}/batch"
        send = partial(send_batch, self._transport, path, kind=Outcome, timeout_seconds=self._timeout_seconds)
        results = each_result(send, [json.loads(item.body) for item in batch])
        for cause, items in Counter(filter(None, map(_refusal, results))).items():
            _log_dropped(items, cause)
        with self._changed:
            for item, result in zip(batch, results, strict=True):
                if not isinstance(result, NoAnswer):
                    self._items.pop(item, None)
            self._changed.notify_all()
        return [result for result in results if isinstance(result, NoAnswer)]


def _refusal(result: Outcome | Problem) -> str | None:
    if isinstance(result, Problem):
        return None if isinstance(result, NoAnswer) else result.detail
    return next((str(each.error.get("detail")) for each in result.results if each.error), None)


def _log_dropped(items: int, cause: str) -> None:
    if items > 0:
        log.error("Dropped %d of the queued rewards and exposures: %s", items, cause)
