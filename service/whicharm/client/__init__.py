"""The Python client. Applications import it, so it loads none of the service's libraries."""

import math
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Self

from whicharm.client import decisions
from whicharm.client.admin import Admin
from whicharm.client.decisions import Retries
from whicharm.client.messages import ChooseRequest, Decision, Outcome, RewardRequest
from whicharm.client.transport import Transport
from whicharm.problems import Problem, invalid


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
        default: str | None = None,
        default_payload: Any = None,
        force: str | None = None,
        segment: str | None = None,
        eligible: list[str] | None = None,
    ) -> Decision:
        """Returns the decision: which variant this user should see.

        If the service cannot answer, returns the variant named by `default`, or raises NoAnswer without
        one. A wrong key or an invalid call always raises Problem.
        """
        request = ChooseRequest(
            experiment=experiment,
            user_id=user_id,
            default=default,
            default_payload=default_payload,
            force=force,
            segment=segment,
            eligible=eligible,
        )
        return decisions.choose(self._transport, request, self._choose_seconds)

    def reward(
        self,
        decision: Decision | str | None = None,
        reward: float | None = None,
        *,
        experiment: str | None = None,
        user_id: str | int | None = None,
        metric: str | None = None,
        event_id: str | int | None = None,
        occurred_at: datetime | None = None,
    ) -> Outcome:
        """Credits a decision (or its id), or else a user's trial in an experiment.

        Given only `user_id` and `metric`, it credits every experiment that has both.
        Tries for `reward_seconds`, then raises NoAnswer. Sending it again later is safe.
        """
        request = RewardRequest(
            decision_id=decision.decision_id if isinstance(decision, Decision) else decision,
            reward=reward,
            experiment=experiment,
            user_id=user_id,
            metric=metric,
            event_id=event_id,
            occurred_at=occurred_at,
        )
        return decisions.reward(self._transport, request, Retries(self._reward_seconds))

    def choose_batch(self, requests: Iterable[ChooseRequest]) -> list[Decision | Problem]:
        """Returns a decision for each of up to 1,000 requests, in order, or a Problem where one failed."""
        return decisions.choose_batch(self._transport, list(requests), self._choose_seconds)

    def reward_batch(self, requests: Iterable[RewardRequest]) -> list[Outcome | Problem]:
        """Returns an outcome for each of up to 1,000 rewards, in order, or a Problem where one failed."""
        return decisions.reward_batch(self._transport, list(requests), Retries(self._reward_seconds))

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
