"""Answers /expose, which turns deferred decisions into trials, and /identify, which links devices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from whicharm.live.assignments import AssignmentLookup
from whicharm.live.calls import Steps, Work
from whicharm.live.gateway import Gateway, refuse, visitors_event
from whicharm.model import events
from whicharm.model.events import RewardStatus
from whicharm.model.experiment import Experiment
from whicharm.model.requests import ExposeRequest, Identified, IdentifyRequest, Outcome, Person
from whicharm.model.trial import Assignment, is_defined
from whicharm.problems import Problem, unknown_decision

WHY_NOT_EXPOSED: dict[int, str] = {
    RewardStatus.EXPIRED: "The deferred decision's window closed before it was exposed.",
    RewardStatus.NOT_SERVED: "The experiment is not running with this deferred decision's variant enabled.",
    RewardStatus.WITHDRAWN: "The deferred decision's user has another by now, or has been erased.",
}
_OUTCOMES: dict[int, Outcome] = {
    RewardStatus.COUNTED: Outcome("counted"),
    RewardStatus.DUPLICATE: Outcome("duplicate", "The decision is a trial already."),
    **{code: Outcome(events.STATUSES[code], message) for code, message in WHY_NOT_EXPOSED.items()},
}
_NOT_DRAWN = Outcome("ignored", "No variant was drawn for that decision, so it cannot become a trial.")
_LINKED = Identified("linked")
_NOT_TWO = Identified("ignored", "The two ids are the same, or one is a placeholder.")


@dataclass
class VisitorUpdater:
    gateway: Gateway
    assignments: AssignmentLookup

    def expose(
        self, requests: Sequence[ExposeRequest | Problem], is_public: bool
    ) -> Work[list[Outcome | Problem]]:
        """Turns deferred decisions into trials, now that their visitors have seen them."""
        items = [item if isinstance(item, Problem) else self._read(item) for item in requests]
        return self.gateway.by_experiment(items, partial(self._expose_in, is_public), refuse("exposure"))

    def _read(self, request: ExposeRequest) -> tuple[int, Assignment | None] | Problem:
        try:
            return self.gateway.signer.read(request.decision_id)
        except Problem as problem:
            return problem

    def _expose_in(
        self, is_public: bool, experiment: Experiment, assignments: list[Assignment | None]
    ) -> Steps[list[Outcome | Problem]]:
        answers = [_without_redis(experiment, assignment, is_public) for assignment in assignments]
        items = [
            each.encode() for each, answer in zip(assignments, answers, strict=True) if each and not answer
        ]
        reply = yield from self.gateway.run("expose", experiment, {}, items)
        statuses = iter(reply[0])
        return [answer or _OUTCOMES[next(statuses)] for answer in answers]

    def identify(self, requests: Sequence[IdentifyRequest]) -> Work[list[Identified | Problem]]:
        """Links each device to its account in all experiments where either has a decision, even deferred."""
        answers: list[Identified | Problem] = []
        people: list[tuple[int, Person]] = []  # each with its request's place
        for place, request in enumerate(requests):
            try:
                person = Person.of(request)
            except Problem as problem:
                answers.append(problem)
                continue
            answers.append(_LINKED if person.device_id else _NOT_TWO)
            people += [(place, person)] if person.device_id else []
        hashes = [self.gateway.signer.hashes(person) for _, person in people]
        found = yield from self.assignments.enrolments(hashes, lambda experiment: True, with_deferred=True)
        items = [(experiment.name, people[index][1]) for index, experiment in found]
        results = yield from self.gateway.by_experiment(items, self._link_in, refuse("link"))
        for (index, _), result in zip(found, results, strict=True):
            # A 404 is from an experiment that has just been deleted.
            if isinstance(result, Problem) and result.status >= 500:
                answers[people[index][0]] = result
        return answers

    def _link_in(self, experiment: Experiment, people: list[Person]) -> Steps[list[Identified]]:
        hashes = [self.gateway.signer.hashes(person) for person in people]
        event = visitors_event(experiment, people)
        yield from self.gateway.run("link", experiment, {"visitors_event": event}, hashes)
        return [_LINKED] * len(people)


def _without_redis(
    experiment: Experiment, assignment: Assignment | None, is_public: bool
) -> Outcome | Problem | None:
    """Returns the answer to an exposure if the decision id alone settles it, or None if Redis must decide."""
    if is_public and not experiment.definition.public:
        return unknown_decision()
    if assignment is None:
        return _NOT_DRAWN
    if not is_defined(experiment, assignment.stratum, assignment.variant):
        return unknown_decision()
    return None if assignment.deferred else _OUTCOMES[RewardStatus.DUPLICATE]
