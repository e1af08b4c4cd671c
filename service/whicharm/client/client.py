"""The client's calls that choose, reward, expose and identify."""

import math
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar

from .admin import Admin
from .breaker import Breaker
from .cache import Cache
from .messages import (
    DEFAULT_ID,
    NOT_A_TRIAL,
    ChooseRequest,
    Decision,
    Outcome,
    RewardRequest,
)
from .per_process import PerProcess
from .problems import NoAnswer, Problem, invalid
from .queue import Kind, Queue
from .requests import choose_body, default_of, expose_body, id_of, may_be_deferred, names_a_visitor
from .sending import Retries, given, log_failure, send_batch, twice_if_dropped, unsendable
from .transport import Json, Transport, encode

T = TypeVar("T")
_Self = TypeVar("_Self", bound="Client")


class ForOutages(NamedTuple):
    """What carries one process through an outage."""

    breaker: Breaker
    cache: Cache
    queue: Queue

    @classmethod
    def of(
        cls,
        transport: Transport,
        choose_seconds: float,
        reward_seconds: float,
        cache_size: int,
        queue_size: int,
    ) -> "ForOutages":
        probe = partial(transport.call, "POST", "/choose/batch", {"requests": []}, Json, choose_seconds)
        return cls(
            Breaker(probe, choose_seconds), Cache(cache_size), Queue(transport, queue_size, reward_seconds)
        )


class Client:
    """A client of one service, safe to share among threads and forks. It connects at the first call.

    `choose_seconds` limits `choose`, `expose` and `identify`. `reward_seconds` limits all the tries of
    `reward`, and `flush` and `close`. `admin_seconds` limits each call of `admin`. For an outage it keeps
    `cache_size` decisions, and lets `queue_size` rewards and exposures wait.
    """

    def __init__(
        self,
        url: str,
        key: str,
        *,
        choose_seconds: float = 0.5,
        reward_seconds: float = 5.0,
        admin_seconds: float = 60.0,
        cache_size: int = 10_000,
        queue_size: int = 10_000,
    ) -> None:
        limits = {"choose": choose_seconds, "reward": reward_seconds, "admin": admin_seconds}
        for call, seconds in limits.items():
            if not 0 < seconds < math.inf:
                raise invalid(f"{call}_seconds", "must be a finite number above 0.")
        for name, size, least in (("cache_size", cache_size, 0), ("queue_size", queue_size, 1)):
            if not least <= size < math.inf:
                raise invalid(name, f"must be a finite number, at least {least}.")
        self._transport = Transport(url, key)
        self._for_outages = PerProcess(
            partial(ForOutages.of, self._transport, choose_seconds, reward_seconds, cache_size, queue_size)
        )
        self._choose_seconds = choose_seconds
        self._reward_seconds = reward_seconds
        self.admin = Admin(self._transport, admin_seconds)

    def choose(
        self,
        experiment: str,
        user_id: str | int | None = None,
        *,
        anonymous_id: str | int | None = None,
        defer: bool = False,
        default: str | None = None,
        default_payload: Any = None,
        force: str | None = None,
        segment: str | None = None,
        eligible: list[str] | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> Decision:
        """Returns the decision: which variant this user should see, out of `eligible` if that is given.

        `anonymous_id` is the device's id, from before signing in. With `defer`, the decision is no trial
        until it is exposed. If the call fails in any way, logs why and returns the user's earlier
        decision or the variant named by `default`, with `default_payload` and the reason `default`. Without a
        default it raises Problem. `force` previews a variant. In `context`, a long text keeps its first and
        last 256 characters, and a list or a value that JSON cannot carry is left out.
        """
        request = ChooseRequest(
            experiment=experiment,
            user_id=user_id,
            anonymous_id=anonymous_id,
            defer=defer,
            default=default,
            default_payload=default_payload,
            force=force,
            segment=segment,
            eligible=eligible,
            context=context,
        )
        body = choose_body(request)
        send = partial(self._transport.call, "POST", "/choose", body, Decision)
        result: Decision | Problem
        try:
            result = self._for_a_page(send, may_repeat=names_a_visitor(body))
        except Problem as problem:
            result = problem
        return self._decide(request, body, result)

    def reward(
        self,
        decision: Decision | str | None = None,
        reward: float | None = None,
        *,
        experiment: str | None = None,
        user_id: str | int | None = None,
        anonymous_id: str | int | None = None,
        metric: str | None = None,
        event_id: str | int | None = None,
        occurred_at: datetime | None = None,
        preferred: str | None = None,
        tie: bool = False,
    ) -> Outcome:
        """Reports a reward, for a decision (or its id) or for a user's trial in an experiment.

        Given only a user and `metric`, it credits the user's trial in every experiment that has that metric.
        A duel takes `preferred` (the winning variant) or `tie` in place of a reward. An unanswered call is
        retried for `reward_seconds`, and then raises NoAnswer. Sending the reward again later is safe.
        Retries back off, and obey Retry-After. A default decision is `ignored`, with no call to the service.
        """
        request = RewardRequest(
            decision_id=None if decision is None else id_of(decision),
            reward=reward,
            experiment=experiment,
            user_id=user_id,
            anonymous_id=anonymous_id,
            metric=metric,
            event_id=event_id,
            occurred_at=occurred_at,
            preferred=preferred,
            tie=tie or None,
        )
        if request.get("decision_id") == DEFAULT_ID:
            return NOT_A_TRIAL
        body = given(request)
        retries = Retries(self._reward_seconds)
        while True:
            try:
                return self._transport.call("POST", "/reward", body, Outcome, retries.timeout_seconds())
            except NoAnswer as problem:
                if not retries.wait(problem.retry_after_seconds):
                    raise

    def reward_later(
        self,
        decision: Decision | str | None = None,
        reward: float | None = None,
        *,
        experiment: str | None = None,
        user_id: str | int | None = None,
        anonymous_id: str | int | None = None,
        metric: str | None = None,
        event_id: str | int | None = None,
        occurred_at: datetime | None = None,
        preferred: str | None = None,
        tie: bool = False,
    ) -> None:
        """Queues a reward, which takes the arguments of `reward`, and returns at once. It never raises.

        `occurred_at` is now, unless given. The reward is sent until the service answers; a refusal is logged.
        """
        request = RewardRequest(
            decision_id=None if decision is None else id_of(decision),
            reward=reward,
            experiment=experiment,
            user_id=user_id,
            anonymous_id=anonymous_id,
            metric=metric,
            event_id=event_id,
            occurred_at=occurred_at or self._transport.clock.now(),
            preferred=preferred,
            tie=tie or None,
        )
        if request.get("decision_id") != DEFAULT_ID:
            self._enqueue("reward", given(request))

    def flush(self) -> bool:
        """Sends what is queued. Returns whether that was done in `reward_seconds`; the rest stays queued."""
        return self._for_outages.get().queue.flush()

    def expose(self, decision: Decision | str) -> Outcome:
        """Reports that a deferred decision's variant was seen, which makes it a trial. Safe to repeat.

        Takes the decision or its id, and waits up to `choose_seconds`. If the call fails, logs why and
        returns the status `failed`. An exposure that went unanswered is queued, and so is not lost.
        A default decision is `ignored`, with no call to the service.
        """
        if id_of(decision) == DEFAULT_ID:
            return NOT_A_TRIAL
        return self._exposed([decision], [self._post("/expose", expose_body(decision))])[0]

    def identify(self, user_id: str | int, anonymous_id: str | int) -> Outcome:
        """Links an account to the device that it signed in on, in every experiment. Safe to repeat.

        Waits up to `choose_seconds`. If the call fails, logs why and returns the status `failed`.
        """
        return self._identified(self._post("/identify", {"user_id": user_id, "anonymous_id": anonymous_id}))

    def choose_batch(self, requests: Iterable[ChooseRequest]) -> list[Decision | Problem]:
        """Returns a decision for each of up to 1,000 requests, in order.

        A request that fails gets its default, or else a Problem in its place. If the service refuses the
        whole batch, that Problem is raised, unless some request has a default.
        """
        requests = list(requests)
        bodies = [choose_body(each) for each in requests]
        defaults = [default_of(each) for each in requests]
        try:
            results = self._ask_for_decisions(bodies, may_repeat=False)
        except Problem as problem:
            if not isinstance(problem, NoAnswer) and not any(defaults):
                raise
            results = self._after_failure(bodies, problem)
        causes: dict[str, list[Problem]] = {}
        for index, (body, result, default) in enumerate(zip(bodies, results, defaults, strict=True)):
            results[index] = self._served(body, result, default)
            if isinstance(result, Problem) and default:
                causes.setdefault(result.code, []).append(result)
        for alike in causes.values():
            log_failure(
                alike[0],
                "Serving earlier decisions or defaults for %d of %d requests",
                len(alike),
                len(requests),
            )
        return results

    def reward_batch(self, requests: Iterable[RewardRequest]) -> list[Outcome | Problem]:
        """Returns an outcome for each of up to 1,000 rewards, in order, or a Problem where one failed.

        Unanswered rewards are retried for `reward_seconds`. Raises Problem if the whole batch is refused.
        """
        requests = list(requests)
        retries = Retries(self._reward_seconds)
        results: list[Outcome | Problem] = [NOT_A_TRIAL] * len(requests)
        waiting = [
            index for index, request in enumerate(requests) if request.get("decision_id") != DEFAULT_ID
        ]
        while True:
            bodies = [given(requests[index]) for index in waiting]
            try:
                answers = send_batch(
                    self._transport, "/reward/batch", bodies, Outcome, retries.timeout_seconds()
                )
                retry_after_seconds = 0.0
            except NoAnswer as problem:
                answers, retry_after_seconds = [problem] * len(waiting), problem.retry_after_seconds
            for index, answer in zip(waiting, answers, strict=True):
                results[index] = answer
            waiting = [index for index in waiting if isinstance(results[index], NoAnswer)]
            if not waiting or not retries.wait(retry_after_seconds):
                return results

    def expose_batch(self, decisions: Iterable[Decision | str]) -> list[Outcome]:
        """Exposes up to 1,000 decisions (or their ids) as `expose` does. The outcomes are in order."""
        decisions = list(decisions)
        sent = [each for each in decisions if id_of(each) != DEFAULT_ID]
        try:
            results = self._ask_to_expose(list(map(expose_body, sent)))
        except Problem as problem:
            results = [problem] * len(sent)
        outcomes = iter(self._exposed(sent, results))
        return [NOT_A_TRIAL if id_of(each) == DEFAULT_ID else next(outcomes) for each in decisions]

    def _after_failure(self, bodies: list[Json], failure: Problem) -> list[Decision | Problem]:
        """Returns a result for each request of a batch whose whole call failed.

        If some requests could not be encoded as JSON, resends the rest. Otherwise each result is `failure`.
        """
        faults = [unsendable(body) for body in bodies] if failure.code == "invalid_json" else []
        if not any(faults):
            return [failure] * len(bodies)
        rest = [body for body, fault in zip(bodies, faults, strict=True) if fault is None]
        try:
            answers = iter(self._ask_for_decisions(rest, may_repeat=False))
        except Problem as problem:
            return [fault or problem for fault in faults]
        return [fault or next(answers) for fault in faults]

    def _decide(self, request: ChooseRequest, body: Json, result: Decision | Problem) -> Decision:
        """Returns what one `choose` gives after this result, or raises."""
        served = self._served(body, result, default_of(request))
        if isinstance(served, Problem):
            raise served
        if isinstance(result, Problem):
            source = "default" if served.is_default else "earlier decision"
            log_failure(result, "Serving the %s %r of %r", source, served.variant, served.experiment)
        return served

    def _served(self, body: Json, result: Decision | Problem, default: Decision | None) -> Decision | Problem:
        earlier = self._for_outages.get().cache.settle(body, result)
        if isinstance(result, Problem) and default is None:
            return result
        if earlier is None:
            return default if isinstance(result, Problem) and default else result
        if earlier.reason == "deferred" and not body.get("defer"):
            # As the service would have, had it got the call.
            self._enqueue("expose", expose_body(earlier))
        return earlier

    def _exposed(self, decisions: list[Decision | str], results: list[Outcome | Problem]) -> list[Outcome]:
        for decision, result in zip(decisions, results, strict=True):
            if isinstance(result, NoAnswer) and may_be_deferred(decision):
                self._enqueue("expose", expose_body(decision))
        if problems := [each for each in results if isinstance(each, Problem)]:
            log_failure(problems[0], "/expose failed for %d of %d decisions", len(problems), len(results))
        return [Outcome("failed", each.detail) if isinstance(each, Problem) else each for each in results]

    def _identified(self, result: Outcome | Problem) -> Outcome:
        if not isinstance(result, Problem):
            return result
        log_failure(result, "/identify failed")
        return Outcome("failed", result.detail)

    def _enqueue(self, kind: Kind, body: Json) -> None:
        try:
            self._for_outages.get().queue.add(kind, encode(body))
        except Problem as problem:
            log_failure(problem, "Dropped a call to /%s", kind)

    def _ask_for_decisions(self, bodies: list[Json], may_repeat: bool) -> list[Decision | Problem]:
        send = partial(send_batch, self._transport, "/choose/batch", bodies, Decision)
        return self._for_a_page(send, may_repeat) if bodies else []

    def _ask_to_expose(self, bodies: list[Json]) -> list[Outcome | Problem]:
        send = partial(send_batch, self._transport, "/expose/batch", bodies, Outcome)
        return self._for_a_page(send, may_repeat=True) if bodies else []

    def _post(self, path: str, body: Json) -> Outcome | Problem:
        try:
            return self._for_a_page(
                partial(self._transport.call, "POST", path, body, Outcome), may_repeat=True
            )
        except Problem as problem:
            return problem

    def _for_a_page(self, send: Callable[[float], T], may_repeat: bool) -> T:
        """Calls `send(timeout)` within `choose_seconds`, unless the breaker is open."""
        attempt = partial(twice_if_dropped, send) if may_repeat else send
        return self._for_outages.get().breaker.call(lambda: attempt(self._choose_seconds))

    def close(self) -> None:
        """Flushes, drops and logs whatever is still queued, and closes the connections."""
        if for_outages := self._for_outages.pop():
            for_outages.breaker.stop_probing()
            for_outages.queue.close()
        self._transport.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
