"""Runs pieces of work side by side, so that they share each round trip to Redis."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from whicharm.live.calls import Call, Claim, Steps, Work
from whicharm.live.confirming import Confirmer
from whicharm.live.store import Unavailable
from whicharm.problems import Problem, internal_error

log = logging.getLogger(__name__)

Key = TypeVar("Key")
Item = TypeVar("Item")
Answer = TypeVar("Answer")

# After this long, other requests get a turn.
SLICE_SECONDS = 0.01


def by_experiment(
    confirmer: Confirmer,
    items: Sequence[tuple[Key, Item] | Problem],
    answer: Callable[[Key, list[Item]], Steps[Sequence[Answer | Problem]]],
) -> Work[list[Answer | Problem]]:
    """Splits a batch by key, which names an experiment, and puts the answers back in order."""
    answers: list[Any] = list(items)
    groups: defaultdict[Key, dict[int, Item]] = defaultdict(dict)
    for place, item in enumerate(items):
        if not isinstance(item, Problem):
            groups[item[0]][place] = item[1]
    pieces = [answer(key, list(group.values())) for key, group in groups.items()]
    for group, result in zip(groups.values(), (yield from run_pipelined(confirmer, pieces)), strict=True):
        group_answers = [result] * len(group) if isinstance(result, Problem) else result
        for place, item_answer in zip(group, group_answers, strict=True):
            answers[place] = item_answer
    return answers


def run_pipelined(confirmer: Confirmer, pieces: Sequence[Steps[Answer]]) -> Work[list[Answer | Problem]]:
    """Runs the pieces and returns their results. One that raises gets a Problem; the others go on."""
    results: list[Any] = [None] * len(pieces)
    replies: dict[int, Any] = dict.fromkeys(range(len(pieces)))
    claims: dict[int, Claim] = {}
    safe_shards: Collection[int] = ()
    pause_at, trip_seconds = time.monotonic() + SLICE_SECONDS, 0.0
    while replies:
        calls: dict[int, Call] = {}
        for place, reply in replies.items():
            steps, wanted = pieces[place], None
            try:
                while wanted is None or (isinstance(wanted, Claim) and wanted.shard in safe_shards):
                    wanted = None
                    if time.monotonic() > pause_at:
                        yield ()
                        pause_at = time.monotonic() + SLICE_SECONDS
                    wanted = steps.throw(reply) if isinstance(reply, Unavailable) else steps.send(reply)
                    reply = None
            except StopIteration as finished:
                results[place] = finished.value
            except Problem as problem:
                results[place] = problem
            except Exception:
                log.exception("A decision failed")
                results[place] = internal_error()
            if isinstance(wanted, Call):
                calls[place] = wanted
            elif wanted:
                claims[place] = wanted._replace(waited_seconds=trip_seconds)
        sent_at = time.monotonic()
        answered, safe_shards = confirmer.run_all(list(calls.values()))
        trip_seconds = time.monotonic() - sent_at
        replies = dict(zip(calls, answered, strict=True))
        if claims and not replies:
            confirmed = yield claims.values()
            unconfirmed = Unavailable("neither its replicas nor SQL confirmed it")
            replies = {place: None if claim in confirmed else unconfirmed for place, claim in claims.items()}
            claims = {}
            pause_at = time.monotonic() + SLICE_SECONDS
    return results
