"""Links a device to an account in every experiment in which either has a trial or a deferred decision."""

from collections.abc import Sequence
from functools import partial

from whicharm.live import visitors
from whicharm.live.assignments import AssignmentLookup
from whicharm.live.batches import by_experiment
from whicharm.live.calls import Claim, Steps, Work
from whicharm.live.confirming import Confirmer
from whicharm.live.definition_cache import DefinitionCache
from whicharm.live.store import Unavailable
from whicharm.model.clock import Clock
from whicharm.model.experiment import Experiment
from whicharm.model.ids import Signer
from whicharm.model.requests import Identified, IdentifyRequest, Person
from whicharm.problems import Problem, unavailable

_LINKED = Identified("linked")
_NOT_TWO = Identified("ignored", "The two ids are the same, or one is a placeholder.")


class Linker:
    def __init__(
        self,
        definitions: DefinitionCache,
        assignments: AssignmentLookup,
        confirmer: Confirmer,
        signer: Signer,
        clock: Clock,
    ) -> None:
        self._definitions = definitions
        self._assignments = assignments
        self._confirmer = confirmer
        self._signer = signer
        self._clock = clock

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
        hashes = [self._signer.hashes(person) for _, person in people]
        found = yield from self._assignments.enrolments(hashes, lambda experiment: True, with_draws=True)
        items = [(experiment.name, people[index][1]) for index, experiment in found]
        results = yield from by_experiment(self._confirmer, items, self._link_in)
        for (index, _), result in zip(found, results, strict=True):
            # A 404 is from an experiment that has just been deleted.
            if isinstance(result, Problem) and result.status >= 500:
                answers[people[index][0]] = result
        return answers

    def _link_in(self, name: str, people: list[Person]) -> Steps[list[Identified]]:
        try:
            return (yield from self._definitions.with_current(name, partial(self._run, people)))
        except Unavailable as error:
            raise unavailable(f"Redis cannot take the link: {error}. Sending it again is safe.") from error

    def _run(self, people: list[Person], experiment: Experiment) -> Steps[list[Identified]]:
        token, hashes = self._confirmer.token(experiment.shard), map(self._signer.hashes, people)
        *_, cursor = yield from visitors.run("link", experiment, token, self._clock(), people, *hashes)
        if cursor:
            yield Claim(experiment.shard, cursor)
        return [_LINKED] * len(people)
