"""The decision calls, narrowed to what the caller's key may do."""

from collections.abc import Sequence
from typing import TypeVar

from flask import request

from whicharm.model.decisions import ChooseRequest, Decision, Outcome, RewardRequest
from whicharm.problems import Problem, unavailable
from whicharm.web.services import Services

Answer = TypeVar("Answer")


class PublicCalls:
    """Anyone can read a public key off a page, so it stands for any visitor at all."""

    def __init__(self, services: Services) -> None:
        self._services = services

    def choose(self, requests: Sequence[ChooseRequest | Problem]) -> list[Decision | Problem]:
        self._require_known_origin()
        return _without_causes(self._services.choose([_choice(each) for each in requests]))

    def reward(self, requests: Sequence[RewardRequest | Problem]) -> list[Outcome | Problem]:
        """From any origin: under some referrer policies a beacon's is `null`, and the id is proof enough."""
        return _without_causes(self._services.reward([_reward(each) for each in requests]))

    def _require_known_origin(self) -> None:
        """A browser sends the call even where it will hide the answer, and nobody would see that trial."""
        origin = request.origin
        if (
            origin
            and origin not in self._services.cors_origins
            and origin.partition("://")[2] != request.host
        ):
            raise Problem(403, "forbidden_origin", "This page's origin is not in WHICHARM_CORS_ORIGINS.")


def calls_for(services: Services, authorization: str) -> Services | PublicCalls:
    keys = services.keys
    if not authorization and "key" in request.args:
        # Any other key gets the answer of a wrong one: a URL ends up in logs.
        caller = keys.caller(request.args["key"])
        if caller is None or caller.role != "public":
            detail = "`?key=` takes only a public key. Send any other as `Authorization: Bearer KEY`."
            raise Problem(401, "unauthorized", detail)
    elif keys.role(authorization) != "public":
        keys.authorise(authorization, "client")
        return services
    return PublicCalls(services)


def _choice(item: ChooseRequest | Problem) -> ChooseRequest | Problem:
    # An `eligible` of one variant is a `force` that counts.
    return _refusal(item, "force", "eligible") or item


def _reward(item: RewardRequest | Problem) -> RewardRequest | Problem:
    return _refusal(item, "user_id", "experiment") or item


def _refusal(item: object, *fields: str) -> Problem | None:
    for field in fields:
        if getattr(item, field, None) is not None:
            return Problem(403, "forbidden", f"A public key may not send `{field}` here. Remove it.", field)
    return None


def _without_causes(answers: list[Answer | Problem]) -> list[Answer | Problem]:
    """The cause of an outage can name a server."""
    outage = unavailable("The service is not available. Try again shortly.")
    return [outage if isinstance(each, Problem) and each.status == 503 else each for each in answers]
