"""Answers /expose, which turns deferred decisions into trials, and /identify, which links devices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from whicharm.live import keys
from whicharm.live.batches import run_pipelined
from whicharm.live.calls import Call, Steps, Work
from whicharm.live.gateway import Gateway, refuse
from whicharm.live.layers import Layers
from whicharm.live.links import split_hashes
from whicharm.model import events
from whicharm.model.access import Scope
from whicharm.model.events import RewardStatus
from whicharm.model.experiment import Experiment
from whicharm.model.requests import ExposeRequest, Identified, IdentifyRequest, Outcome, Person
from whicharm.model.trial import WITH_USER, Assignment, encode_for_id, is_defined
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
_TAKEN = Identified("ignored", "The device has another account, or an id was first linked in the other role.")


@dataclass
class VisitorUpdater:
    gateway: Gateway
    layers: Layers

    def expose(
        self, requests: Sequence[ExposeRequest | Problem], scopes: Sequence[Scope], is_public: bool
    ) -> Work[list[Outcome | Problem]]:
        """Turns deferred decisions into trials, now that their visitors have seen them."""
        items = [
            item if isinstance(item, Problem) else self._read(item, scope)
            for item, scope in zip(requests, scopes, strict=True)
        ]
        return self.gateway.by_experiment(items, partial(self._expose_in, is_public), refuse("exposure"))

    def _read(self, request: ExposeRequest, scope: Scope) -> tuple[int, Scope, Assignment | None] | Problem:
        try:
            experiment_id, assignment = self.gateway.signer.read(request.decision_id)
        except Problem as problem:
            return problem
        return experiment_id, scope, assignment

    def _expose_in(
        self, is_public: bool, experiment: Experiment, assignments: list[Assignment | None]
    ) -> Steps[list[Outcome | Problem]]:
        answers = [_without_redis(experiment, assignment, is_public) for assignment in assignments]
        places = [place for place, answer in enumerate(answers) if not answer]
        deferred = [each for each, answer in zip(assignments, answers, strict=True) if each and not answer]
        resolved_at, _ = yield from self.gateway.links.resolve(())
        targets = yield from self.targets(experiment, deferred, is_linking=bool(resolved_at))
        for place, target in zip(places, targets, strict=True):
            answers[place] = None if target else _OUTCOMES[RewardStatus.WITHDRAWN]
        items = list(filter(None, targets))
        reply = yield from self.gateway.run("expose", experiment, {"resolved_at": resolved_at}, items)
        statuses = iter(reply[0])
        return [answer or _OUTCOMES[next(statuses)] for answer in answers]

    def targets(
        self, experiment: Experiment, assignments: list[Assignment], *, is_linking: bool
    ) -> Steps[list[bytes | None]]:
        """Encodes decisions for a script that may expose them, each with the hashes of whoever holds it.

        Gives None for one that may not be exposed, since its person is in another experiment of the layer.
        Unless the installation `is_linking`, the script needs no hashes.
        """
        targets: list[bytes | None] = list(map(encode_for_id, assignments))
        if not is_linking or experiment.definition.state != "running":
            return targets
        opened_ms = self.gateway.clock() - experiment.metric.window_ms
        held = {
            place: each.encode()
            for place, each in enumerate(assignments)
            if each.deferred == WITH_USER and each.decided_at_ms >= opened_ms
        }
        if not held:
            return targets
        draw_order = keys.of_experiment(experiment.id).draw_order
        holders = yield Call("holders", (draw_order,), items=list(held.values()))
        _, identities = yield from self.gateway.links.resolve_hashes(holders)
        elsewhere = yield from self.layers.find_elsewhere(experiment, identities)
        for place, identity, is_elsewhere in zip(held, identities, elsewhere, strict=True):
            targets[place] = None if is_elsewhere else held[place] + identity.hashes
        return targets

    def identify(self, requests: Sequence[IdentifyRequest]) -> Work[list[Identified | Problem]]:
        """Links each device to its account."""
        answers: list[Identified | Problem] = []
        people: dict[int, Person] = {}  # by their requests' places
        for place, request in enumerate(requests):
            try:
                person = Person.of(request)
            except Problem as problem:
                answers.append(problem)
                continue
            answers.append(_NOT_TWO)
            people |= {place: person} if person.device_id else {}
        linking = self.gateway.links.resolve_or_refuse(list(people.values()))
        (result,) = yield from run_pipelined(self.gateway.confirmer, [linking])
        for index, place in enumerate(people):
            if isinstance(result, Problem):
                answers[place] = result
            elif (identity := result.identities[index]).hashes and not identity.stand_in:
                sent = split_hashes(self.gateway.signer.hashes(people[place]))
                answers[place] = _LINKED if {*sent} <= {*split_hashes(identity.hashes)} else _TAKEN
        return answers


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
