"""Where Redis can fail over, finds out whether an event is safe: on every replica, or else in SQL.

A stream entry that must be safe before its caller is answered is a *claim*. WAIT confirms most claims.
If replicas lag, a thread wakes the writer, which leaves a *receipt* in Redis for each claim that it commits.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from random import Random
from typing import Any, TypeVar

from whicharm.live import keys
from whicharm.live.calls import Call, Claim, Work, pages
from whicharm.live.lua import ClaimState
from whicharm.live.servers import Replicas
from whicharm.live.store import Store, Unavailable
from whicharm.model.events import NEEDS_RECEIPT

log = logging.getLogger(__name__)

T = TypeVar("T")

_PATIENCE_SECONDS = 0.25
# An idle Redis ends a wait up to 100 ms late, and the writer needs the rest of the time.
_REPLICA_WAIT_MS = 20
# After a wait for replicas times out, only the writer's receipts are checked for this long.
_LAGGING_SECONDS = 0.1
_POLL_SECONDS = 0.003
_OVERDUE_POLL_SECONDS = 0.05


class Confirmation:
    """The claims that one caller waits for, and which of them have been confirmed."""

    def __init__(self, claims: Collection[Claim], when_confirmed: Callable[[], object]) -> None:
        self.confirmed: set[Claim] = set()
        self.open = set(claims)
        self.seconds = _PATIENCE_SECONDS - min(claim.waited_seconds for claim in claims)
        self.deadline = time.monotonic() + self.seconds
        self.has_woken_writer = False
        self.when_confirmed = when_confirmed


class Confirmer:
    """Runs a worker's scripts, and confirms their claims in a background thread."""

    def __init__(self, store: Store, replicas: Replicas, random: Random) -> None:
        self._store = store
        self._replicas = replicas
        self._random = random
        self._lock = threading.Lock()
        self._waiting: list[Confirmation] = []
        self._has_news = threading.Event()
        self._is_running = False
        self._lagging_until: dict[str, float] = {}  # by server, until its replicas have caught up
        # Shards with an overdue claim. They fail fast, or they would count trials whose visitors fall back.
        self._stalled: set[int] = set()

    def token(self, shard: int) -> str:
        """Returns a random token for a stream entry. Raises Unavailable if the shard has an overdue claim.

        Where Redis can fail over, the token has a prefix that tells the script to make a claim.
        """
        if shard in self._stalled:
            raise Unavailable("neither its replicas nor SQL confirm events")
        prefix = NEEDS_RECEIPT if self._replicas.of_shard[shard].promotable else ""
        return f"{prefix}{self._random.getrandbits(63)}"

    def run_all(self, calls: Sequence[Call]) -> tuple[list[Any], Collection[int]]:
        """Runs the calls. Returns their replies, and the shards whose new claims all replicas now hold."""
        replication = self._replicas.of_shard[0]
        is_healthy = replication.promotable and replication.all_connected and not self._lagging_until
        if not (is_healthy and self._store.is_one_server) or all(call.logs_in is None for call in calls):
            return self._store.run_all(calls), ()
        shards = {call.logs_in for call in calls if call.logs_in is not None}
        checks = {shard: _confirm_call(shard, []) for shard in shards}
        replies, replicated_from = self._run_and_wait("", [*calls, *checks.values()], replication.promotable)
        checked = zip(checks, replies[len(calls) :], strict=True)
        return replies[: len(calls)], [shard for shard, reply in checked if _is_safe(reply, replicated_from)]

    def start_confirming(
        self, claims: Collection[Claim], when_confirmed: Callable[[], object]
    ) -> Confirmation:
        """Starts confirming claims. `when_confirmed` is called, from another thread, only if all succeed."""
        confirmation = Confirmation(claims, when_confirmed)
        with self._lock:
            self._waiting.append(confirmation)
            self._has_news.set()
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, daemon=True).start()
        return confirmation

    def finish(self, work: Work[T]) -> T:
        """Runs the work to its end in this thread, blocking while its claims are confirmed."""
        confirmed: Collection[Claim] = ()
        try:
            claims = next(work)
            while True:
                if claims:
                    confirmation = self.start_confirming(claims, (is_confirmed := threading.Event()).set)
                    is_confirmed.wait(confirmation.seconds)
                    confirmed = confirmation.confirmed
                claims = work.send(confirmed)
        except StopIteration as finished:
            result: T = finished.value
            return result

    def _run(self) -> None:
        while True:
            with self._lock:
                self._has_news.clear()
                self._waiting = [batch for batch in self._waiting if batch.open]
                waiting = self._waiting.copy()
            now = time.monotonic()
            self._stalled = {claim.shard for batch in waiting if batch.deadline < now for claim in batch.open}
            if waiting:
                try:
                    self._poll(waiting)
                except Exception:
                    log.exception("Events could not be confirmed")
                if unsettled := [batch for batch in waiting if batch.open]:
                    is_urgent = any(batch.deadline > now for batch in unsettled)
                    self._has_news.wait(_POLL_SECONDS if is_urgent else _OVERDUE_POLL_SECONDS)
            elif not self._has_news.wait(1):
                with self._lock:
                    if not self._waiting:
                        self._is_running = False
                        return

    def _poll(self, waiting: list[Confirmation]) -> None:
        by_server: defaultdict[str, defaultdict[int, list[Claim]]] = defaultdict(lambda: defaultdict(list))
        for confirmation in waiting:
            for claim in confirmation.open:
                by_server[self._store.server_of(keys.of_shard(claim.shard).status)][claim.shard].append(claim)
        confirmed: set[Claim] = set()
        held: set[Claim] = set()
        for server, by_shard in by_server.items():
            for claim, state in self._ask(server, by_shard).items():
                if state != ClaimState.GONE:
                    (confirmed if state == ClaimState.IN_SQL else held).add(claim)
        for confirmation in waiting:
            confirmation.confirmed |= confirmation.open & confirmed
            confirmation.open -= confirmed
            if not confirmation.open:
                confirmation.when_confirmed()
            elif confirmation.deadline < time.monotonic():
                confirmation.open &= held  # the others are lost, or Redis is down
        if need_writer := [batch for batch in waiting if batch.open and not batch.has_woken_writer]:
            with suppress(Unavailable):
                self._store.run("wake", (keys.WAKE,))
            for confirmation in need_writer:
                confirmation.has_woken_writer = True

    def _ask(self, server: str, by_shard: dict[int, list[Claim]]) -> dict[Claim, int]:
        """Returns each claim's `ClaimState`. A claim that all replicas hold is safe, and counts as IN_SQL."""
        replication = self._replicas.of_shard[next(iter(by_shard))]
        will_wait = replication.all_connected and time.monotonic() > self._lagging_until.get(server, 0)
        asked = [(shard, page) for shard, claims in by_shard.items() for page in pages(claims)]
        calls = [_confirm_call(shard, claims) for shard, claims in asked]
        if will_wait:
            replies, replicated_from = self._run_and_wait(server, calls, replication.promotable)
        else:
            replies, replicated_from = self._store.run_all(calls), None
        return {
            claim: ClaimState.IN_SQL
            if state == ClaimState.IN_STREAM and _is_safe(reply, replicated_from)
            else state
            for (_, claims), reply in zip(asked, replies, strict=True)
            if not isinstance(reply, Unavailable)
            for claim, state in zip(claims, reply[1], strict=True)
        }

    def _run_and_wait(self, server: str, calls: list[Call], replicas: int) -> tuple[list[Any], bytes | None]:
        """Returns the calls' replies, and the primary's replication id if all replicas have the writes."""
        replies, acknowledged, replication_id = self._store.run_and_wait(calls, replicas, _REPLICA_WAIT_MS)
        if acknowledged < replicas:
            self._lagging_until[server] = time.monotonic() + _LAGGING_SECONDS
            return replies, None
        self._lagging_until.pop(server, None)
        return replies, replication_id


def _is_safe(reply: list[Any] | Unavailable, replicated_from: bytes | None) -> bool:
    """Returns whether the replicas hold a shard's whole stream, from a primary known to lack no events.

    `reply[0]`, from `confirm.lua`, is the replication id of the last primary that the writer found complete.
    `replicated_from` is the current primary's id, or None if some replica lacks the writes.
    """
    return replicated_from is not None and not isinstance(reply, Unavailable) and reply[0] == replicated_from


def _confirm_call(shard: int, claims: Sequence[Claim]) -> Call:
    shard_keys = keys.of_shard(shard)
    script_keys = shard_keys.status, shard_keys.stamps, shard_keys.events, shard_keys.receipts
    return Call("confirm", script_keys, items=[claim.cursor for claim in claims])
