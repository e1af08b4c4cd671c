"""The fast lane: which calls skip Flask, and what they are answered."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.json import Decoder

from whicharm.model.decisions import Batch, ChooseRequest, RewardRequest
from whicharm.problems import Problem
from whicharm.web import inputs, replies
from whicharm.web.coalescing import Coalescer
from whicharm.web.services import Services

Headers = tuple[tuple[str, str], ...]

_JSON = (("Content-Type", "application/json"), *replies.STANDING_HEADERS.items())
_encode = msgspec.json.Encoder().encode


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes


class Route(NamedTuple):
    path: str
    is_batch: bool
    decoder: Decoder[Any]
    coalescer: Coalescer

    def requests(self, body: bytes) -> list[Any] | None:
        """None unless the body is well formed: Flask explains what is wrong with any other."""
        try:
            decoded = self.decoder.decode(body) if len(body) <= inputs.MAX_BODY_BYTES else None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None
        return None if decoded is None else decoded.requests if self.is_batch else [decoded]


class Lane:
    def __init__(self, services: Services) -> None:
        self.services = services
        choosing, rewarding = (services.choose, services.fall_back), (services.reward, services.turn_away)
        # A queue each, so that no single call waits behind a line of batches.
        routes = (
            Route("/choose", False, Decoder(ChooseRequest), Coalescer(*choosing)),
            Route("/choose/batch", True, Decoder(Batch[ChooseRequest]), Coalescer(*choosing)),
            Route("/reward", False, Decoder(RewardRequest), Coalescer(*rewarding)),
            Route("/reward/batch", True, Decoder(Batch[RewardRequest]), Coalescer(*rewarding)),
        )
        self._routes = {route.path: route for route in routes}
        self.answered_at = 0.0

    def route(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> Route | None:
        """Header names are in lower case."""
        if method != "POST" or b"origin" in headers or self.role(headers) not in ("client", "admin"):
            return None
        return self._routes.get(path)

    def role(self, headers: Mapping[bytes, bytes]) -> str | None:
        return self.services.keys.role(headers.get(b"authorization", b"").decode("latin-1"))

    def reply(self, route: Route, answers: Sequence[Any], started: float) -> Reply:
        answer = replies.results(answers) if route.is_batch else answers[0]
        reply = refusal(answer) if isinstance(answer, Problem) else Reply(200, _JSON, _encode(answer))
        self.answered_at = time.perf_counter()
        self.services.metrics.count_request(route.path, reply.status, self.answered_at - started)
        return reply


def refusal(problem: Problem) -> Reply:
    headers = replies.headers_of(problem) | replies.STANDING_HEADERS
    return Reply(problem.status, tuple(headers.items()), _encode(replies.describe(problem)))
