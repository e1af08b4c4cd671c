"""Each visitor's last decision in each experiment. It is read only when the service cannot give theirs."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from .messages import Decision
from .problems import NoAnswer, Problem
from .transport import Json, encode

# The reasons of a decision that holds the visitor's own variant.
_DRAWN = ("policy", "sticky", "deferred")


class _Entry(NamedTuple):
    """Payloads are kept as JSON, so that no caller can change them and many visitors share one copy."""

    bare: Decision
    payloads: bytes

    @classmethod
    def of(cls, decision: Decision) -> "_Entry":
        payloads = msgspec.json.encode([decision.payload, decision.rival_payload])
        return cls(replace(decision, payload=None, rival_payload=None), _one_copy(payloads))

    def served_again(self) -> Decision:
        payload, rival_payload = msgspec.json.decode(self.payloads)
        reason = "sticky" if self.bare.reason == "policy" else self.bare.reason
        return replace(self.bare, payload=payload, rival_payload=rival_payload, reason=reason, counted=False)


@lru_cache(maxsize=1000)
def _one_copy(data: bytes) -> bytes:
    return data


class Cache:
    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._entries: OrderedDict[tuple[str, ...], _Entry] = OrderedDict()
        self._stopped: set[str] = set()  # paused or concluded when last heard of, whoever asked

    def settle(self, body: Json, result: Decision | Problem) -> Decision | None:
        """Takes note of a call's result. Returns the visitor's earlier decision, if that is to be served."""
        key = _key(body) if self._size and "force" not in body else None
        with self._lock:
            if isinstance(result, Decision):
                self._note_state(result)
            if key is None:
                return None
            if isinstance(result, NoAnswer) or (isinstance(result, Decision) and result.reason == "fallback"):
                return self._earlier(key, body, result)
            self._entries.pop(key, None)
            if isinstance(result, Decision):
                self._entries[key] = _Entry.of(result)
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        return None

    def _note_state(self, decision: Decision) -> None:
        if decision.reason in _DRAWN:
            self._stopped.discard(decision.experiment)
        elif decision.reason in ("paused", "winner"):
            self._stopped.add(decision.experiment)

    def _earlier(self, key: tuple[str, ...], body: Json, result: Decision | NoAnswer) -> Decision | None:
        if (entry := self._entries.get(key)) is None:
            return None
        earlier = entry.bare
        if earlier.reason in _DRAWN and earlier.experiment in self._stopped:
            return None
        shown = {earlier.variant, earlier.rival or earlier.variant}
        if isinstance(result, Decision):
            if earlier.reason not in _DRAWN:
                return None
            if result.still_served is not None and not shown.issubset(result.still_served):
                del self._entries[key]
                return None
        eligible = body.get("eligible", shown)
        if not isinstance(eligible, Iterable) or not all(name in list(eligible) for name in shown):
            return None
        return entry.served_again()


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
