"""Runs child processes, and stops them in the reverse of the order in which they started."""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from whicharm.problems import Problem

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# The shortest time between starts, so that a child that keeps crashing cannot take a whole core.
_RESTART_SECONDS = 2
# Wrappers such as `timeout` deliver one signal twice. A repeat within this time is ignored.
_ECHO_SECONDS = 0.25


class Stopped(Exception):
    """Raised after a signal such as SIGTERM, to shut down gracefully."""


@dataclass
class Child:
    """A child process, with all that is needed to start it again."""

    name: str
    command: Sequence[str]
    stop_seconds: float
    # Standard input, unlike a command line, is hidden from other users. It closes when the supervisor dies.
    stdin: bytes = field(default=b"", repr=False)
    environment: Mapping[str, str] | None = field(default=None, repr=False)
    folder: Path | None = None
    descriptors: Sequence[int] = ()
    process: subprocess.Popen[bytes] = field(init=False)
    started_at: float = field(init=False)

    @property
    def ending(self) -> str | None:
        status = self.process.poll()
        return None if status is None else f"signal {-status}" if status < 0 else f"status {status}"

    def start(self) -> None:
        self.started_at = time.monotonic()
        # In its own session, so that Ctrl-C reaches the supervisor alone.
        self.process = subprocess.Popen(
            self.command,
            stdin=subprocess.PIPE,
            bufsize=0,
            env=self.environment,
            cwd=self.folder,
            pass_fds=self.descriptors,
            start_new_session=True,
        )
        assert self.process.stdin
        with suppress(BrokenPipeError):  # It is dead already, which the supervisor reports.
            self.process.stdin.write(self.stdin)

    def stop(self) -> bool:
        """Sends SIGTERM, waits up to `stop_seconds`, then kills the group. Returns True on a clean exit."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(self.stop_seconds)
        self.kill()
        assert self.process.stdin
        self.process.stdin.close()
        return self.process.wait() in (0, -signal.SIGTERM)

    def kill(self) -> None:
        """Kills the child's whole process group."""
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a group of zombies.
            os.killpg(self.process.pid, signal.SIGKILL)


class Supervisor:
    """Starts, restarts and stops child processes. One signal stops them gracefully; a second kills them."""

    def __init__(self) -> None:
        self._children: list[Child] = []
        self._signalled_at: float | None = None
        self._forced = False
        self._signals = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]

    def __enter__(self) -> Self:
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it, and it must stay ignored
            self._signals.append(signal.SIGHUP)
        for number in self._signals:
            signal.signal(number, self._on_signal)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        if isinstance(error, Stopped):
            log.info("Stopping. Another Ctrl-C or SIGTERM forces it.")
        failed = []
        while self._children:
            if not self._children[-1].stop():
                failed.append(self._children[-1].name)
            self._children.pop()
        # Only the exit is left, and one more Ctrl-C should not cut its clean-up short.
        for number in self._signals:
            signal.signal(number, signal.SIG_IGN)
        if self._forced:
            raise Problem(500, "forced_stop", "Stopped by force. The next start completes the history.")
        if failed and isinstance(error, Stopped):
            raise Problem(500, "unclean_stop", f"The {' and the '.join(failed)} did not stop cleanly.")
        return isinstance(error, Stopped)

    def start(self, child: Child) -> None:
        self._check()
        child.start()
        self._children.append(child)

    def watch(self, until: Callable[[], bool]) -> None:
        """Waits for `until` to be true. Raises if a signal arrives or a child exits first."""
        self._check()
        while not until():
            time.sleep(_POLL_SECONDS)
            self._check()

    def keep_alive(self) -> None:
        """Restarts any child that exits. Raises Stopped when a signal arrives."""
        while self._signalled_at is None:
            for child in self._children:
                if child.ending and time.monotonic() - child.started_at >= _RESTART_SECONDS:
                    log.error("The %s ended with %s, and starts again.", child.name, child.ending)
                    child.stop()
                    child.start()
            time.sleep(_POLL_SECONDS)
        raise Stopped

    def _check(self) -> None:
        if self._signalled_at is not None:
            raise Stopped
        for child in self._children:
            if child.ending:
                detail = f"The {child.name} ended with {child.ending} as it started."
                raise Problem(500, "child_ended", detail)

    def _on_signal(self, _number: int, _frame: object) -> None:
        if self._signalled_at is None:
            self._signalled_at = time.monotonic()
        elif time.monotonic() - self._signalled_at > _ECHO_SECONDS:
            self._forced = True
            for child in self._children:
                child.kill()
