"""Answers /choose, /reward, /expose, their batches, /identify and OFREP, with keys, CORS and errors.

It depends on no web framework. The event-loop server passes it many calls at once, and Flask one at a time.
"""

import hashlib
import logging
from codecs import BOM_UTF8
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import parse_qs

import msgspec
from msgspec.json import Decoder
from msgspec.structs import replace

from whicharm.live.assignments import AssignmentLookup
from whicharm.live.calls import Work
from whicharm.live.choosing import Chooser
from whicharm.live.definition_cache import DefinitionCache
from whicharm.live.rewarding import Rewarder
from whicharm.live.visitors import VisitorUpdater
from whicharm.model import validation
from whicharm.model.access import Caller, Scope, needs_no_scope
from whicharm.model.requests import (
    Batch,
    Choice,
    ChooseRequest,
    Decision,
    ExposeRequest,
    IdentifyRequest,
    Outcome,
    RewardRequest,
    not_for_public_keys,
)
from whicharm.problems import Problem, describe, internal_error, overloaded, unavailable
from whicharm.web import messages
from whicharm.web.api import browsers, ofrep
from whicharm.web.api.browsers import Proxies
from whicharm.web.callers import Callers, lapsed
from whicharm.web.messages import BASE_HEADERS, JSON_HEADERS, Failure, Head, Headers, Reply, encode
from whicharm.web.prometheus import Metrics

log = logging.getLogger(__name__)

T = TypeVar("T")
Core = Literal["choose", "reward", "expose", "identify", "all_flags"]


class Route(NamedTuple):
    rule: str  # as Flask and the metrics name it
    core: Core  # the operation behind the route
    request_type: Any = None  # None for OFREP, which has its own parser
    is_batch: bool = False


_FLAGS = "/ofrep/v1/evaluate/flags"
_ONE_FLAG, _ALL_FLAGS = Route(f"{_FLAGS}/<text:key>", "choose"), Route(_FLAGS, "all_flags")
ROUTES = (
    Route("/choose", "choose", ChooseRequest),
    Route("/choose/batch", "choose", ChooseRequest, is_batch=True),
    Route("/reward", "reward", RewardRequest),
    Route("/reward/batch", "reward", RewardRequest, is_batch=True),
    Route("/expose", "expose", ExposeRequest),
    Route("/expose/batch", "expose", ExposeRequest, is_batch=True),
    Route("/identify", "identify", IdentifyRequest),
    _ONE_FLAG,
    _ALL_FLAGS,
)
_BY_PATH = {route.rule: route for route in ROUTES}
_REQUEST_TYPES = {route.request_type for route in ROUTES if route.request_type}
_DECODERS = {kind: Decoder(kind) for kind in _REQUEST_TYPES}
_BATCH_DECODERS = {kind: Decoder(Batch[kind]) for kind in _REQUEST_TYPES}  # type: ignore[valid-type]


class AdmittedCall(NamedTuple):
    """A decision request whose method, key and origin have been accepted."""

    route: Route
    head: Head
    caller: Caller
    cors: Headers


def route_of(path: str) -> Route | None:
    return _ONE_FLAG if _flag_key(path) else _BY_PATH.get(path)


@dataclass(frozen=True)
class DecisionHandler:
    chooser: Chooser
    rewarder: Rewarder
    visitors: VisitorUpdater
    assignments: AssignmentLookup
    definitions: DefinitionCache
    callers: Callers
    cors_origins: frozenset[str]
    proxies: Proxies
    metrics: Metrics

    def admit(self, head: Head) -> AdmittedCall | Reply | None:
        """Checks a call's key before its body is read, and its origin if a public key asks for a variant.

        Returns the accepted call, or a Reply that refuses it or answers a CORS preflight. Returns None if
        the path is not in ROUTES, or if the request is neither a POST nor an allowed preflight.
        """
        if (route := route_of(head.path)) is None:
            return None
        cors = self._cors_headers(route, head)
        if head.method != "POST":
            is_preflight = head.method == "OPTIONS" and cors
            return Reply(204, browsers.PREFLIGHT + cors + BASE_HEADERS) if is_preflight else None
        try:
            caller = self._caller(route, head)
        except Problem as problem:
            return self.refuse(head, problem)
        # A browser sends the call even if CORS hides the answer, which would count a trial that nobody saw.
        # A reward may have any origin: some referrer policies hide a beacon's, and the id is proof enough.
        is_public_choice = caller.role == "public" and route.core in ("choose", "all_flags")
        if is_public_choice and not cors and browsers.is_foreign(head):
            detail = "This page's origin is not in WHICHARM_CORS_ORIGINS."
            return self.refuse(head, Problem(403, "forbidden_origin", detail))
        return AdmittedCall(route, head, caller, cors)

    def refuse(self, head: Head, problem: Problem) -> Reply:
        """Returns the error reply for a Problem, in the route's format and with its CORS headers."""
        route = route_of(head.path)
        is_ofrep = route in (_ONE_FLAG, _ALL_FLAGS)
        reply = ofrep.refusal(problem, _flag_key(head.path)) if is_ofrep else messages.refusal(problem)
        return reply._replace(headers=reply.headers + self._cors_headers(route, head)) if route else reply

    def answer(
        self, calls: Sequence[tuple[AdmittedCall, bytes]], is_overloaded: bool = False
    ) -> Work[list[Reply]]:
        """Answers (call, body) pairs together. If `is_overloaded`, each gets a fallback or a 503 instead.

        The calls must share one `route.core`, and either all or none of them must have a public key.
        """
        # Keys are checked again: a kept connection's call was admitted long ago, and a body can come late.
        by_digest = {call.caller.digest: call.caller for call, _ in calls}
        holds = {digest: self.callers.holds(caller) for digest, caller in by_digest.items()}
        parsed = [self._parse(call, body) if holds[call.caller.digest] else lapsed() for call, body in calls]
        items = [item for call_items in parsed if not isinstance(call_items, Problem) for item in call_items]
        scopes = [
            call.caller.scope
            for (call, _), call_items in zip(calls, parsed, strict=True)
            if not isinstance(call_items, Problem)
            for _ in call_items
        ]
        try:
            answers = yield from self._run(calls[0][0], items, scopes, is_overloaded)
        except Problem as problem:
            answers = [problem] * len(items)
        except Exception:
            log.exception("A decision failed")
            answers = [internal_error()] * len(items)
        replies, remaining = [], iter(answers)
        for (call, _), call_items in zip(calls, parsed, strict=True):
            if isinstance(call_items, Problem):
                replies.append(self.refuse(call.head, call_items))
            else:
                replies.append(self._reply(call, list(islice(remaining, len(call_items)))))
            if call.route is _ALL_FLAGS:
                yield ()  # lets other requests run, since this reply lists every experiment
        return replies

    def _cors_headers(self, route: Route, head: Head) -> Headers:
        return () if route.core == "identify" else browsers.cors_headers(self.cors_origins, head)

    def _caller(self, route: Route, head: Head) -> Caller:
        authorization = head.header(b"authorization")
        if route in (_ONE_FLAG, _ALL_FLAGS) and (key := head.header(b"x-api-key")):
            authorization = f"Bearer {key}"
        if route.core == "identify":
            if not (linker := self.callers.authorise(authorization, "client")).may_link:
                raise needs_no_scope("A link")
            return linker
        if not authorization and (in_query := _key_in(head.query)) is not None:
            # A secret key is refused like a wrong one, since URLs end up in logs.
            if (caller := self.callers.with_key(in_query)) and caller.role == "public":
                return caller
            detail = "`?key=` takes only a public key. Send any other as `Authorization: Bearer KEY`."
            raise self.callers.refusal(in_query, detail)
        return self.callers.authorise(authorization, "client", "public")

    def _parse(self, call: AdmittedCall, body: bytes) -> Sequence[Any] | Problem:
        """Returns a body's requests, or a Problem if it is invalid. A batch's bad items become Problems."""
        route, head, is_public = call.route, call.head, call.caller.role == "public"
        body, may_link = body.removeprefix(BOM_UTF8), call.caller.may_link
        try:
            if route is _ALL_FLAGS and not is_public:
                return [ofrep.lookup(body, may_link=may_link)]
            if route in (_ONE_FLAG, _ALL_FLAGS):
                request = ofrep.request(_flag_key(head.path), body, may_link=may_link)
                return [Choice(request, self._address(call), True)]
            requests = _requests(body, route.request_type, route.is_batch)
        except Problem as problem:
            return problem
        if is_public:
            requests = [_refuse_private_fields(item) for item in requests]
        elif not may_link:
            requests = [_refuse_link(item) for item in requests]
        if route.core != "choose":
            return requests
        address = self._address(call)
        return [item if isinstance(item, Problem) else Choice(item, address) for item in requests]

    def _address(self, call: AdmittedCall) -> bytes | None:
        """Returns the visitor's IP address for the rate limit, or None unless the call has a public key."""
        if call.caller.role != "public":
            return None
        return self.proxies.visitor(call.head.peer, call.head.header(b"x-forwarded-for"))

    def _run(
        self, call: AdmittedCall, items: list[Any], scopes: list[Scope], is_overloaded: bool
    ) -> Work[Iterable[Any]]:
        core, is_public = call.route.core, call.caller.role == "public"
        if core == "choose":
            if is_overloaded:
                decisions = [
                    item if isinstance(item, Problem) else self.chooser.fall_back(item, scope)
                    for item, scope in zip(items, scopes, strict=True)
                ]
            else:
                decisions = yield from self.chooser.choose(items, scopes)
            self.metrics.count_decisions(decisions)
            return decisions
        if core == "reward":
            outcomes: list[Outcome | Problem] = [overloaded()] * len(items)
            if not is_overloaded:
                outcomes = yield from self.rewarder.reward(items, scopes, is_public)
            self.metrics.count_rewards(outcomes)
            return outcomes
        if is_overloaded:
            raise overloaded()
        if core == "expose":
            return (yield from self.visitors.expose(items, scopes, is_public))
        if core == "identify":
            return (yield from self.visitors.identify(items))
        if is_public:
            return (yield from self._draw_public_flags(items, scopes))
        return (yield from self.assignments.decisions(items, scopes))

    def _draw_public_flags(
        self, choices: list[Choice], scopes: list[Scope]
    ) -> Work[list[list[Decision | ofrep.EvaluationFailure]]]:
        """Draws a deferred decision for each visitor in each `public` experiment of its scope."""
        public = yield from self.assignments.public_experiments()
        flags = []
        for choice, scope in zip(choices, scopes, strict=True):
            names = list(filter(scope.has, public))
            each_flag = [replace(choice, request=replace(choice.request, experiment=name)) for name in names]
            answers = yield from self.chooser.choose(each_flag, [scope] * len(names))
            self.metrics.count_decisions(answers)
            flags.append(
                [
                    answer if isinstance(answer, Decision) else ofrep.failure(_for_the_public(answer), name)
                    for name, answer in zip(names, answers, strict=True)
                    if isinstance(answer, Decision) or answer.status != 404
                ]
            )
        return flags

    def _reply(self, call: AdmittedCall, answers: list[Any]) -> Reply:
        route, headers = call.route, JSON_HEADERS + call.cors
        if call.caller.role == "public":
            answers = [_for_the_public(item) if isinstance(item, Problem) else item for item in answers]
        if route.is_batch:
            results = [Failure(describe(item)) if isinstance(item, Problem) else item for item in answers]
            decisions = [item for item in answers if isinstance(item, Decision)]
            parts = (
                each for item in decisions for each in (item.payload, item.rival_payload, item.still_served)
            )
            return Reply(
                200, headers, messages.list_body("results", results, (each for each in parts if each))
            )
        if isinstance(answer := answers[0], Problem):
            return self.refuse(call.head, answer)
        if route is _ALL_FLAGS:
            flags = ofrep.bulk_evaluation(answer, self.definitions.latest, call.caller.role == "public")
            return _all_flags(call, flags)
        if route is _ONE_FLAG:
            answer = ofrep.evaluation(answer, self.definitions.latest)
        return Reply(200, headers, encode(answer))


def _flag_key(path: str) -> str:
    return path[len(_FLAGS) + 1 :] if path.startswith(f"{_FLAGS}/") else ""


@lru_cache(maxsize=64)
def _key_in(query: bytes) -> str | None:
    return next(iter(parse_qs(query.decode("latin-1"), keep_blank_values=True).get("key", ())), None)


def _requests(body: bytes, kind: Any, is_batch: bool) -> list[Any]:
    """Decodes a body into requests of type `kind`. An invalid body is parsed again, to name the fault."""
    try:
        return _BATCH_DECODERS[kind].decode(body).requests if is_batch else [_DECODERS[kind].decode(body)]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        value = validation.parse(body)
    if not is_batch:
        return [validation.convert(value, kind)]
    return [_item(item, kind) for item in validation.convert(value, Batch[Any]).requests]


def _item(value: Any, kind: type[T]) -> T | Problem:
    try:
        return validation.convert(value, kind)
    except Problem as problem:
        return problem


def _refuse_private_fields(item: T) -> T | Problem:
    """Returns a public caller's request as it is, or a Problem if it sets a field that needs a secret key."""
    fields = []
    if isinstance(item, RewardRequest):
        fields = ["user_id", "anonymous_id", "experiment"]
    elif isinstance(item, ChooseRequest):
        # `eligible` with one variant would force that variant, and be counted too.
        fields = ["force", "eligible"]
        if item.user_id is not None:  # both ids together would link a device to an account
            fields.append("anonymous_id")
    for field in fields:
        if getattr(item, field) is not None:
            return not_for_public_keys(field)
    return item


def _refuse_link(item: T) -> T | Problem:
    """Returns a scoped caller's request as it is, or a Problem if it has both ids, which would link them."""
    if getattr(item, "anonymous_id", None) is None or getattr(item, "user_id", None) is None:
        return item
    return needs_no_scope("Sending `anonymous_id` beside `user_id` links them. A link", "anonymous_id")


def _for_the_public(problem: Problem) -> Problem:
    """Rewords a Problem for a caller with a public key."""
    if problem.code == "unavailable":  # the cause of an outage can name a server
        return unavailable("The service is not available. Try again shortly.")
    if problem.code == "unknown_experiment":
        detail = f"{problem.detail} A public key reaches only experiments with `public` set."
        return Problem(problem.status, problem.code, detail, problem.field)
    return problem


def _all_flags(call: AdmittedCall, flags: list[ofrep.Evaluation | ofrep.EvaluationFailure]) -> Reply:
    values = (flag.value for flag in flags if isinstance(flag, ofrep.Evaluation))
    body = messages.list_body("flags", flags, (value for value in values if isinstance(value, msgspec.Raw)))
    digest = hashlib.blake2s(digest_size=20)
    for piece in [body] if isinstance(body, bytes) else body:
        digest.update(piece)
    etag = f'"{digest.hexdigest()}"'
    cached_tags = {tag.strip().removeprefix("W/") for tag in call.head.header(b"if-none-match").split(",")}
    if cached_tags & {etag, "*"}:
        return Reply(304, (("ETag", etag), *BASE_HEADERS, *call.cors))
    return Reply(200, (("ETag", etag), *JSON_HEADERS, *call.cors), body)
