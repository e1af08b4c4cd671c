"""Starts background threads that begin their work again after an error."""

import logging
import math
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

_RESTART_SECONDS = 1
_COMPLAINT_SECONDS = 60


def start(name: str, work: Callable[..., object], *arguments: object) -> threading.Thread:
    """Runs `work` in a daemon thread until it returns. If it raises, logs why and calls it again."""

    def run() -> None:
        complained_at = -math.inf
        while True:
            try:
                work(*arguments)
                return
            except Exception:
                if time.monotonic() - complained_at >= _COMPLAINT_SECONDS:
                    complained_at = time.monotonic()
                    log.exception("The thread that %s failed, and starts again", name)
            time.sleep(_RESTART_SECONDS)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
