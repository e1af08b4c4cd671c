"""Requests and replies as plain values, shared by the event-loop server and Flask."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from whicharm.problems import Problem, ProblemBody, describe

Headers = tuple[tuple[str, str], ...]

MIB = 1024 * 1024
MAX_BODY_BYTES = MIB
MAX_ADMIN_BODY_BYTES = 16 * MIB
# A dashboard form can hold 100 payloads of 16 KiB, which percent escapes can make three times as long.
MAX_FORM_BYTES = 6 * MIB
# A decision shared through a cache by many visitors would ruin the counts.
BASE_HEADERS: Headers = (("Cache-Control", "no-store"), ("X-Content-Type-Options", "nosniff"))
JSON_HEADERS: Headers = (("Content-Type", "application/json"), *BASE_HEADERS)

_PIECE_BYTES = 256 * 1024
# Roughly the size of a list item without its payload, whether as text or as an object.
_ITEM_BYTES = 250

encode = msgspec.json.Encoder().encode


class Head(NamedTuple):
    """A request without its body."""

    method: str
    path: str  # with percent escapes decoded
    query: bytes
    headers: dict[bytes, bytes]  # names in lower case, and repeated ones joined
    peer: str  # the address that the connection came from

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")


class ListBody:
    """A reply body `{name: [items]}`, encoded as it is sent, since repeated payloads can make it huge."""

    def __init__(self, name: str, items: Sequence[Any], largest_payload_bytes: int) -> None:
        self._name = name
        self._items = items
        self._step = max(1, _PIECE_BYTES // (largest_payload_bytes + _ITEM_BYTES))
        self.held_bytes = _ITEM_BYTES * len(items) + _PIECE_BYTES

    def __iter__(self) -> Iterator[bytes]:
        opening = b'{"%b":[' % self._name.encode()
        for start in range(0, len(self._items), self._step):
            yield opening + encode(self._items[start : start + self._step])[1:-1]
            opening = b","
        yield b"]}"

    def __len__(self) -> int:
        return sum(map(len, self))


def list_body(name: str, items: Sequence[Any], payloads: Iterable[msgspec.Raw]) -> bytes | ListBody:
    largest = max(map(len, payloads), default=0)
    if len(items) * (largest + _ITEM_BYTES) <= _PIECE_BYTES:
        return encode({name: items})
    return ListBody(name, items, largest)


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes | ListBody = b""


class Healthy(Struct):
    status: Literal["ok"]


class Failure(Struct):
    error: ProblemBody


def refusal(problem: Problem) -> Reply:
    """Returns the problem as an RFC 9457 reply."""
    headers = (("Content-Type", "application/problem+json"), *BASE_HEADERS, *headers_of(problem))
    return Reply(problem.status, headers, encode(describe(problem)))


def headers_of(problem: Problem) -> Headers:
    return {401: (("WWW-Authenticate", "Bearer"),), 503: (("Retry-After", "1"),)}.get(problem.status, ())


def too_large(limit_bytes: int) -> Problem:
    limit = f"{limit_bytes // MIB} MiB" if limit_bytes >= MIB else f"{limit_bytes // 1024} KiB"
    return Problem(413, "body_too_large", f"The body is over {limit}. Send less at once.")
