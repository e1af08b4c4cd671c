"""Turns deferred decisions into trials, once their visitors have seen them."""

from collections.abc import Sequence
from functools import partial

from whicharm.live.calls import Steps, Work
from whicharm.live.gateway import Gateway, refuse
from whicharm.live.lua import ExposureStatus
from whicharm.model import events
from whicharm.model.experiment import Experiment
from whicharm.model.requests import ExposeRequest, Outcome
from whicharm.model.trial import Assignment, is_defined
from whicharm.problems import Problem, unknown_decision

WHY_NOT_EXPOSED: dict[int, str] = {
    ExposureStatus.EXPIRED: "The deferred decision's window closed before it was exposed.",
    ExposureStatus.NOT_SERVED: "The experiment is not running with this deferred decision's variant enabled.",
    ExposureStatus.WITHDRAWN: "The deferred decision's user has another by now, or has been erased.",
}
_OUTCOMES: dict[int, Outcome] = {
    ExposureStatus.EXPOSED: Outcome("counted"),
    ExposureStatus.ALREADY_A_TRIAL: Outcome("duplicate", "The decision is a trial already."),
    **{code: Outcome(events.STATUSES[code], message) for code, message in WHY_NOT_EXPOSED.items()},
}
_NOT_DRAWN = Outcome("ignored", "No variant was drawn for that decision, so it cannot become a trial.")


class Exposer:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def expose(
        self, requests: Sequence[ExposeRequest | Problem], is_public: bool
    ) -> Work[list[Outcome | Problem]]:
        items = [item if isinstance(item, Problem) else self._read(item) for item in requests]
        return self._gateway.by_experiment(items, partial(self._expose_in, is_public), refuse("exposure"))

    def _read(self, request: ExposeRequest) -> tuple[int, Assignment | None] | Problem:
        try:
            return self._gateway.signer.read(request.decision_id)
        except Problem as problem:
            return problem

    def _expose_in(
        self, is_public: bool, experiment: Experiment, assignments: list[Assignment | None]
    ) -> Steps[list[Outcome | Problem]]:
        answers = [_without_redis(experiment, assignment, is_public) for assignment in assignments]
        items = [
            each.encode() for each, answer in zip(assignments, answers, strict=True) if each and not answer
        ]
        reply = yield from self._gateway.run("expose", experiment, {"now_ms": self._gateway.clock()}, items)
        statuses = iter(reply[0])
        return [answer or _OUTCOMES[next(statuses)] for answer in answers]


def _without_redis(
    experiment: Experiment, assignment: Assignment | None, is_public: bool
) -> Outcome | Problem | None:
    """Returns the answer to an exposure if the decision id alone settles it, and None if Redis must."""
    if is_public and not experiment.definition.public:
        return unknown_decision()
    if assignment is None:
        return _NOT_DRAWN
    if not is_defined(experiment, assignment.stratum, assignment.variant):
        return unknown_decision()
    return None if assignment.deferred else _OUTCOMES[ExposureStatus.ALREADY_A_TRIAL]
