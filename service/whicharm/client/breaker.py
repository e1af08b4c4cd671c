"""Ends the waiting for a service that does not answer. A probe finds out when it is back, so no page does."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from .problems import NoAnswer, NotAsked, Problem, is_silence
from .sending import log

T = TypeVar("T")

_FAILURES_TO_OPEN = 3
_PROBE_EVERY_SECONDS = 1.0
_IDLE_SECONDS = 60.0


class Breaker:
    def __init__(self, probe: Callable[[], object], timeout_seconds: float) -> None:
        self._probe = probe
        # It stays open only while probes fail. In a process that is suspended between requests, it lapses.
        self._hold_seconds = timeout_seconds + 3 * _PROBE_EVERY_SECONDS
        self._lock = threading.Lock()
        self._failures = 0
        self._cause = NoAnswer(503, "unreachable", "")
        self._open_until = self._probe_until = 0.0
        self._is_probing = False

    def refusal(self) -> NotAsked | None:
        """Returns the problem to give in place of a call, while the breaker is open."""
        now = time.monotonic()
        self._probe_until = now + _IDLE_SECONDS
        if now >= self._open_until:
            return None
        self._start_probing()
        cause = self._cause
        return NotAsked(cause.status, cause.code, f"Not tried, after several failures: {cause.detail}")

    def call(self, send: Callable[[], T]) -> T:
        if refusal := self.refusal():
            raise refusal
        try:
            result = send()
        except Problem as problem:
            if problem.code != "invalid_json":  # which says nothing of the service
                self.record(problem)
            raise
        self.record(None)
        return result

    def record(self, problem: Problem | None) -> None:
        with self._lock:
            if not (isinstance(problem, NoAnswer) and is_silence(problem)):
                self._failures, self._open_until = 0, 0.0
                return
            self._failures, self._cause = self._failures + 1, problem
            if (failures := self._failures) < _FAILURES_TO_OPEN:
                return
            self._open_until = time.monotonic() + self._hold_seconds
        if failures == _FAILURES_TO_OPEN:
            log.warning("Not waiting for the service until it answers again: %s", problem)
        self._start_probing()

    def stop_probing(self) -> None:
        self._probe_until = 0.0

    def _start_probing(self) -> None:
        with self._lock:
            was_probing, self._is_probing = self._is_probing, True
        if not was_probing:
            try:
                threading.Thread(target=self._keep_probing, name="whicharm-probe", daemon=True).start()
            except RuntimeError:  # Python is exiting, or has no thread to spare. The breaker will lapse.
                self._is_probing = False

    def _keep_probing(self) -> None:
        while True:
            time.sleep(_PROBE_EVERY_SECONDS)
            with self._lock:
                if time.monotonic() >= min(self._open_until, self._probe_until):
                    self._is_probing = False
                    return
            try:
                self._probe()
            except Problem as problem:
                if is_silence(problem):
                    self.record(problem)
                    continue
            with self._lock:
                # A probe is less work than a decision, so one more failure opens it again.
                self._failures, self._open_until = min(self._failures, _FAILURES_TO_OPEN - 1), 0.0
