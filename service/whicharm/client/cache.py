"""Each visitor's last decision in each experiment. It is read only when the service cannot give theirs."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from .messages import Decision
from .problems import NoAnswer, Problem
from .transport import Json, encode

# The reasons of a decision that holds the visitor's own variant.
_DRAWN = ("policy", "sticky", "deferred")


class Cache:
    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._decisions: OrderedDict[tuple[str, ...], Decision] = OrderedDict()
        self._stopped: set[str] = set()  # paused or concluded when last heard of, whoever asked

    def settle(self, body: Json, result: Decision | Problem) -> Decision | None:
        """Takes note of a call's result. Returns the visitor's earlier decision, if that is to be served."""
        if "force" in body or (key := _key(body)) is None:
            return None
        with self._lock:
            if isinstance(result, NoAnswer) or (isinstance(result, Decision) and result.reason == "fallback"):
                return self._earlier(key, body, result)
            self._decisions.pop(key, None)
            if isinstance(result, Decision):
                self._keep(key, result)
        return None

    def _keep(self, key: tuple[str, ...], decision: Decision) -> None:
        if decision.reason in _DRAWN:
            self._stopped.discard(decision.experiment)
        elif decision.reason in ("paused", "winner"):
            self._stopped.add(decision.experiment)
        self._decisions[key] = decision
        if len(self._decisions) > self._size:
            self._decisions.popitem(last=False)

    def _earlier(self, key: tuple[str, ...], body: Json, result: Decision | NoAnswer) -> Decision | None:
        if (earlier := self._decisions.get(key)) is None:
            return None
        if earlier.reason in _DRAWN and earlier.experiment in self._stopped:
            return None
        shown = {earlier.variant, earlier.rival or earlier.variant}
        if isinstance(result, Decision):
            if earlier.reason not in _DRAWN:
                return None
            if result.still_served is not None and not shown.issubset(result.still_served):
                del self._decisions[key]
                return None
        eligible = body.get("eligible", shown)
        if not isinstance(eligible, Iterable) or not all(name in list(eligible) for name in shown):
            return None
        return replace(
            earlier, counted=False, reason="sticky" if earlier.reason == "policy" else earlier.reason
        )


def _key(body: Json) -> tuple[str, ...] | None:
    """Both ids are in it, since many people may share a device, or an account such as "guest"."""
    ids = [body[name] for name in ("user_id", "anonymous_id") if name in body]
    if not ids:
        return None
    try:
        # As the service reads them: 7 equals "7", and an object's own `str` may not tell people apart.
        return tuple(each if type(each) is str else _as_text(each) for each in (body.get("experiment"), *ids))
    except Problem:
        return None


def _as_text(value: object) -> str:
    return str(msgspec.json.decode(encode(value)))
