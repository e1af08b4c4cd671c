"""Links a device to an account in every experiment in which either has a trial or a deferred decision."""

from collections.abc import Sequence

from whicharm.live.assignments import AssignmentLookup
from whicharm.live.calls import Steps, Work
from whicharm.live.gateway import Gateway, refuse
from whicharm.model.experiment import Experiment
from whicharm.model.requests import Identified, IdentifyRequest, Person
from whicharm.problems import Problem

_LINKED = Identified("linked")
_NOT_TWO = Identified("ignored", "The two ids are the same, or one is a placeholder.")


class Linker:
    def __init__(self, gateway: Gateway, assignments: AssignmentLookup) -> None:
        self._gateway = gateway
        self._assignments = assignments

    def identify(self, requests: Sequence[IdentifyRequest]) -> Work[list[Identified | Problem]]:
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
        hashes = [self._gateway.signer.hashes(person) for _, person in people]
        found = yield from self._assignments.enrolments(hashes, lambda experiment: True, with_deferred=True)
        items = [(experiment.name, people[index][1]) for index, experiment in found]
        results = yield from self._gateway.by_experiment(items, self._link_in, refuse("link"))
        for (index, _), result in zip(found, results, strict=True):
            # A 404 is from an experiment that has just been deleted.
            if isinstance(result, Problem) and result.status >= 500:
                answers[people[index][0]] = result
        return answers

    def _link_in(self, experiment: Experiment, people: list[Person]) -> Steps[list[Identified]]:
        hashes = [self._gateway.signer.hashes(person) for person in people]
        yield from self._gateway.run("link", experiment, {"now_ms": self._gateway.clock()}, hashes, people)
        return [_LINKED] * len(people)
