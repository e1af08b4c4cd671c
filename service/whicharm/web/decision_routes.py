"""/choose and /reward. A single call is a batch of one."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from flask import Blueprint, Response, request

from whicharm.model import validation
from whicharm.model.decisions import Batch, ChooseRequest, RewardRequest
from whicharm.problems import Problem
from whicharm.web import inputs
from whicharm.web.access import PublicCalls, calls_for
from whicharm.web.replies import reply, results
from whicharm.web.services import Services

Request = TypeVar("Request")
Core = Callable[[Sequence[Request | Problem]], Sequence[object]]


def blueprint(services: Services) -> Blueprint:
    routes = Blueprint("decisions", __name__)

    def calls() -> Services | PublicCalls:
        return calls_for(services, request.headers.get("Authorization", ""))

    @routes.post("/choose")
    def choose() -> Response:
        return _one(ChooseRequest, calls().choose)

    @routes.post("/choose/batch")
    def choose_batch() -> Response:
        return _many(ChooseRequest, calls().choose)

    @routes.post("/reward")
    def reward() -> Response:
        return _one(RewardRequest, calls().reward)

    @routes.post("/reward/batch")
    def reward_batch() -> Response:
        return _many(RewardRequest, calls().reward)

    return routes


def _one(kind: type[Request], core: Core[Request]) -> Response:
    (answer,) = core([validation.convert(inputs.body(), kind)])
    if isinstance(answer, Problem):
        raise answer
    return reply(answer)


def _many(kind: type[Request], core: Core[Request]) -> Response:
    answers = core([_item(each, kind) for each in validation.convert(inputs.body(), Batch[Any]).requests])
    return reply(results(answers))


def _item(value: Any, kind: type[Request]) -> Request | Problem:
    try:
        return validation.convert(value, kind)
    except Problem as problem:
        return problem
