"""Runs many `Steps` generators side by side, so that they share each round trip to Redis."""

import logging
import time
from collections import deque
from collections.abc import Collection, Sequence
from itertools import repeat
from types import GeneratorType
from typing import Any, TypeVar

from whicharm.live.calls import Call, Claim, Steps, Work
from whicharm.live.confirming import Confirmer
from whicharm.live.store import Unavailable
from whicharm.problems import Problem, internal_error

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")

# After this long, other requests get a turn.
SLICE_SECONDS = 0.01
# A round trip ends with the call that passes this many arguments, which Redis runs in about 20 ms.
_ARGUMENTS_A_TRIP = 8000


def run_pipelined(confirmer: Confirmer, pieces: Sequence[Steps[Answer]]) -> Work[list[Answer | Problem]]:
    """Runs the generators, pipelining their Redis calls. Returns the result or Problem of each."""
    results: list[Any] = [None] * len(pieces)
    # The pieces that can go on, each with its reply and the shards that the reply's trip made safe.
    ready: deque[tuple[int, Any, Collection[int]]] = deque((place, None, ()) for place in range(len(pieces)))
    claims: dict[int, Claim] = {}
    pause_at, trip_seconds = time.monotonic() + SLICE_SECONDS, 0.0
    while ready:
        calls: dict[int, Call] = {}
        arguments = 0
        while ready and arguments < _ARGUMENTS_A_TRIP:
            place, reply, safe_shards = ready.popleft()
            steps, wanted = pieces[place], None
            try:
                while wanted is None or (isinstance(wanted, Claim) and wanted.shard in safe_shards):
                    wanted = None
                    if time.monotonic() > pause_at:
                        yield ()
                        pause_at = time.monotonic() + SLICE_SECONDS
                    wanted = steps.throw(reply) if isinstance(reply, Unavailable) else steps.send(reply)
                    reply = None
                    if isinstance(wanted, GeneratorType):
                        nested, wanted = wanted, None
                        reply = yield from nested
            except StopIteration as finished:
                results[place] = finished.value
            except Problem as problem:
                results[place] = problem
            except Exception:
                log.exception("A decision failed")
                results[place] = internal_error()
            if isinstance(wanted, Call):
                calls[place] = wanted
                arguments += len(wanted.keys) + len(wanted.arguments) + len(wanted.items)
            elif isinstance(wanted, Claim):
                claims[place] = wanted._replace(waited_seconds=trip_seconds)
        if calls:
            sent_at = time.monotonic()
            replies, safe_shards = confirmer.run_all(list(calls.values()))
            trip_seconds = time.monotonic() - sent_at
            ready += zip(calls, replies, repeat(safe_shards))
        elif claims:
            confirmed = yield claims.values()
            unconfirmed = Unavailable("neither its replicas nor SQL confirmed it")
            ready += (
                (place, None if claim in confirmed else unconfirmed, ()) for place, claim in claims.items()
            )
            claims = {}
            pause_at = time.monotonic() + SLICE_SECONDS
    return results
