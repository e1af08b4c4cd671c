"""Sends a file's batches of rewards, and counts what became of them."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event
from typing import get_args

from msgspec import Struct

from whicharm.client import Client, NoAnswer, Outcome, Problem
from whicharm.model.requests import Status
from whicharm.offline.rewards.spool import LANES, Batch

# Counted beside the service's statuses, for a reward that it answered with an error.
REFUSED = "refused"
_MOST_REASONS = 20  # of one status


class Reason(Struct):
    """Why some rows did not count."""

    status: str
    message: str
    rows: int
    first_row: int


class Answers:
    def __init__(self) -> None:
        self.statuses = Counter(dict.fromkeys((*get_args(Status), REFUSED), 0))
        self._reasons: dict[str, dict[str, Reason]] = {status: {} for status in self.statuses}

    @property
    def reasons(self) -> list[Reason]:
        by_status = (sorted(own.values(), key=lambda each: each.first_row) for own in self._reasons.values())
        return [reason for own in by_status for reason in own]

    def add(self, rows: list[int], answers: list[Outcome | Problem]) -> None:
        results = list(map(_result, answers))
        for (status, message), count in Counter(results).items():
            self.statuses[status] += count
            own = self._reasons.setdefault(status, {})
            if message and (message in own or len(own) < _MOST_REASONS):
                row = rows[results.index((status, message))]
                reason = own.setdefault(message, Reason(status, message, 0, row))
                reason.rows, reason.first_row = reason.rows + count, min(reason.first_row, row)


def _result(answer: Outcome | Problem) -> tuple[str, str | None]:
    if isinstance(answer, Problem):
        return REFUSED, answer.detail
    for each in answer.results:
        if each.error:
            return REFUSED, f"In {each.experiment!r}, {each.message}"
    return answer.status, answer.message


def send(client: Client, batches: Iterable[Batch], advance: Callable[[int], None]) -> Answers:
    """Raises a Problem once a batch is refused whole, or a reward has gone unanswered for all its retries."""
    answers, has_stopped = Answers(), Event()
    waiting: deque[tuple[Batch, Future[list[Outcome | Problem] | None]]] = deque()

    def post(batch: Batch) -> list[Outcome | Problem] | None:
        # Nothing may overtake a batch that failed, or a later row could become its trial's first reward.
        if has_stopped.is_set():
            return None
        try:
            results = client.reward_batch(batch.requests)
            if unanswered := next((each for each in results if isinstance(each, NoAnswer)), None):
                raise unanswered
        except BaseException:
            has_stopped.set()
            raise
        return results

    def collect(down_to: int) -> None:
        while len(waiting) > down_to:
            batch, future = waiting.popleft()
            if (results := future.result()) is not None:
                answers.add(batch.rows, results)
                advance(len(results))

    with ExitStack() as stack:
        lanes = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(LANES)]
        stack.callback(has_stopped.set)
        for batch in batches:
            waiting.append((batch, lanes[batch.lane].submit(post, batch)))
            collect(2 * LANES)
        collect(0)
    return answers
