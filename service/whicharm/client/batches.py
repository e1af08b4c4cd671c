"""A batch call, whose items succeed or fail one by one."""

from typing import TypeVar

import msgspec

from whicharm.client.transport import Json, Transport, problem_from
from whicharm.problems import Problem

T = TypeVar("T")

# The service holds a batch this large for up to a second while its history writer is behind.
_LARGE_ITEMS = 100
_HELD_SECONDS = 1.0


class _Results(msgspec.Struct):
    results: list[Json]


def send(
    transport: Transport, path: str, bodies: list[Json], kind: type[T], timeout_seconds: float
) -> list[T | Problem]:
    if not bodies:
        return []
    timeout_seconds += _HELD_SECONDS if len(bodies) >= _LARGE_ITEMS else 0
    results = transport.call("POST", path, {"requests": bodies}, _Results, timeout_seconds).results
    return [
        problem_from(each["error"]) if "error" in each else msgspec.convert(each, kind) for each in results
    ]
