"""The client's calls that choose, reward, expose and identify."""

import math
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, TypeVar, cast

from .admin import Admin
from .messages import (
    DEFAULT_ID,
    MAX_VALUE_CHARACTERS,
    NOT_A_TRIAL,
    ChooseRequest,
    Decision,
    Outcome,
    RewardRequest,
)
from .problems import NoAnswer, Problem, invalid
from .sending import Retries, given, log_failure, send_batch, twice_if_dropped, unsendable
from .transport import Json, Transport

_Self = TypeVar("_Self", bound="Client")


class Client:
    """A client of one service, safe to share among threads and forks. It connects at the first call."""

    def __init__(
        self,
        url: str,
        key: str,
        *,
        choose_seconds: float = 0.5,
        reward_seconds: float = 5.0,
        admin_seconds: float = 60.0,
    ) -> None:
        limits = {"choose": choose_seconds, "reward": reward_seconds, "admin": admin_seconds}
        for call, seconds in limits.items():
            if not 0 < seconds < math.inf:
                raise invalid(f"{call}_seconds", "must be a finite number above 0.")
        self._transport = Transport(url, key)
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
        until it is exposed. If the call fails in any way, logs why and returns the variant named by
        `default`. Without a default it raises Problem.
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
        body = _choose_body(request)
        send = partial(self._transport.call, "POST", "/choose", body, Decision)
        try:
            # Without an id, a retry could count a second trial.
            if "user_id" in body or "anonymous_id" in body:
                return twice_if_dropped(send, self._choose_seconds)
            return send(self._choose_seconds)
        except Problem as problem:
            if (decision := _default(request)) is None:
                raise
            log_failure(problem, "Serving the default %r of %r", decision.variant, decision.experiment)
            return decision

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
        """
        request = RewardRequest(
            decision_id=None if decision is None else _id_of(decision),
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

    def expose(self, decision: Decision | str) -> Outcome:
        """Reports that a deferred decision's variant was seen, which makes it a trial. Safe to repeat.

        Takes the decision or its id, and waits up to `choose_seconds`. If the call fails, logs why and
        returns the status `failed`.
        """
        if _id_of(decision) == DEFAULT_ID:
            return NOT_A_TRIAL
        return self._post("/expose", {"decision_id": _id_of(decision)})

    def identify(self, user_id: str | int, anonymous_id: str | int) -> Outcome:
        """Links an account to the device that it signed in on, in every experiment. Safe to repeat.

        Waits up to `choose_seconds`. If the call fails, logs why and returns the status `failed`.
        """
        return self._post("/identify", {"user_id": user_id, "anonymous_id": anonymous_id})

    def choose_batch(self, requests: Iterable[ChooseRequest]) -> list[Decision | Problem]:
        """Returns a decision for each of up to 1,000 requests, in order.

        A request that fails gets its default, or else a Problem in its place. If the service refuses the
        whole batch, that Problem is raised, unless some request has a default.
        """
        requests = list(requests)
        bodies = [_choose_body(each) for each in requests]
        defaults = [_default(each) for each in requests]
        try:
            results = send_batch(self._transport, "/choose/batch", bodies, Decision, self._choose_seconds)
        except Problem as problem:
            if not isinstance(problem, NoAnswer) and not any(defaults):
                raise
            results = self._after_failure(bodies, problem)
        causes: dict[str, list[Problem]] = {}
        for index, (result, default) in enumerate(zip(results, defaults, strict=True)):
            if isinstance(result, Problem) and default:
                results[index] = default
                causes.setdefault(result.code, []).append(result)
        for alike in causes.values():
            log_failure(alike[0], "Serving defaults for %d of %d requests", len(alike), len(requests))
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
        ids = list(map(_id_of, decisions))
        bodies = [{"decision_id": each} for each in ids if each != DEFAULT_ID]
        try:
            send = partial(send_batch, self._transport, "/expose/batch", bodies, Outcome)
            results = twice_if_dropped(send, self._choose_seconds)
        except Problem as problem:
            results = [problem] * len(bodies)
        if problems := [each for each in results if isinstance(each, Problem)]:
            log_failure(problems[0], "/expose failed for %d of %d decisions", len(problems), len(results))
        outcomes = (Outcome("failed", each.detail) if isinstance(each, Problem) else each for each in results)
        return [NOT_A_TRIAL if each == DEFAULT_ID else next(outcomes) for each in ids]

    def _after_failure(self, bodies: list[Json], failure: Problem) -> list[Decision | Problem]:
        """Returns a result for each request of a batch whose whole call failed.

        If some requests could not be encoded as JSON, resends the rest. Otherwise each result is `failure`.
        """
        faults = [unsendable(body) for body in bodies] if failure.code == "invalid_json" else []
        if not any(faults):
            return [failure] * len(bodies)
        rest = [body for body, fault in zip(bodies, faults, strict=True) if fault is None]
        try:
            answers = iter(send_batch(self._transport, "/choose/batch", rest, Decision, self._choose_seconds))
        except Problem as problem:
            return [fault or problem for fault in faults]
        return [fault or next(answers) for fault in faults]

    def _post(self, path: str, body: Json) -> Outcome:
        """POSTs within `choose_seconds`. If the call fails, logs why and returns the status `failed`."""
        try:
            send = partial(self._transport.call, "POST", path, body, Outcome)
            return twice_if_dropped(send, self._choose_seconds)
        except Problem as problem:
            log_failure(problem, "%s failed", path)
            return Outcome("failed", problem.detail)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _id_of(decision: Decision | str) -> str:
    # Not isinstance: where both distributions are installed, each has its own Decision.
    return cast(str, getattr(decision, "decision_id", decision))


def _choose_body(request: ChooseRequest) -> Json:
    body = given({**request, "default": None, "default_payload": None})
    if body.get("defer") is False:
        del body["defer"]
    if isinstance(context := body.get("context"), Mapping):
        body["context"] = _readable(context)
    return body


def _readable(context: Mapping[str, object]) -> Json:
    """Returns a copy of the context with only its JSON-encodable scalars, and long strings shortened."""
    scalars = {
        name: _ends(value) if isinstance(value, str) else value
        for name, value in context.items()
        if isinstance(value, str) or not isinstance(value, Collection)
    }
    if unsendable(scalars) is None:
        return scalars
    # A value such as NaN is left out, so the service takes it as missing, as pandas would.
    return {name: value for name, value in scalars.items() if unsendable({name: value}) is None}


def _ends(text: str) -> str:
    """Returns a text without its middle, if it is long. The service reads only its start and its end."""
    most = MAX_VALUE_CHARACTERS
    return text if len(text) <= 2 * most else text[:most] + text[-most:]


def _default(request: ChooseRequest) -> Decision | None:
    if (variant := request.get("default")) is None:
        return None
    payload = request.get("default_payload")
    return Decision(DEFAULT_ID, request.get("experiment", ""), variant, payload, None, "default", False)
