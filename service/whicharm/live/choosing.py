"""Decides which variant each visitor gets, and why."""

from collections.abc import Sequence
from functools import partial

from whicharm.live.batches import by_experiment
from whicharm.live.calls import Steps, Work
from whicharm.live.confirming import Confirmer
from whicharm.live.definition_cache import DefinitionCache, Reference
from whicharm.live.drawing import HAD_DRAW, HAD_TRIAL, JUST_EXPOSED, LIMITED, Draw, Drawer
from whicharm.live.store import Unavailable
from whicharm.model import payloads
from whicharm.model.experiment import Experiment
from whicharm.model.ids import Signer
from whicharm.model.requests import Choice, Decision, Reason, Visit, visit
from whicharm.model.trial import ASSIGNMENT, NOT_A_TRIAL, id_bytes
from whicharm.problems import Problem

_REASONS: dict[int, Reason] = {HAD_TRIAL: "sticky", HAD_DRAW: "deferred", JUST_EXPOSED: "policy"}


class Chooser:
    def __init__(
        self, definitions: DefinitionCache, confirmer: Confirmer, drawer: Drawer, signer: Signer
    ) -> None:
        self._confirmer = confirmer
        self._definitions = definitions
        self._drawer = drawer
        self._signer = signer

    def choose(self, choices: Sequence[Choice | Problem]) -> Work[list[Decision | Problem]]:
        items = [item if isinstance(item, Problem) else (item.request.experiment, item) for item in choices]
        return by_experiment(self._confirmer, items, self._choose_in)

    def fall_back(self, choice: Choice) -> Decision | Problem:
        try:
            return self._fall_back(choice.request.experiment, [choice])[0]
        except Problem as problem:
            return problem

    def _fall_back(self, name: Reference, choices: list[Choice]) -> list[Decision | Problem]:
        experiment = self._definitions.without_redis(name)
        return [self._undrawn(experiment, _visit(experiment, choice), "fallback") for choice in choices]

    def _choose_in(self, name: Reference, choices: list[Choice]) -> Steps[list[Decision | Problem]]:
        try:
            return (yield from self._definitions.with_current(name, partial(self._decide, choices)))
        except Unavailable:
            return self._fall_back(name, choices)

    def _decide(self, choices: list[Choice], experiment: Experiment) -> Steps[list[Decision | Problem]]:
        visits = [_visit(experiment, choice) for choice in choices]
        running = experiment.definition.state == "running"
        drawing = {
            place: visit
            for place, visit in enumerate(visits)
            if running and isinstance(visit, Visit) and visit.forced is None
        }
        drawn = yield from self._drawer.draw(experiment, list(drawing.values()))
        draws = dict(zip(drawing, drawn, strict=True))
        return [
            self._drawn(experiment, drawing[place], draws[place])
            if place in draws
            else self._undrawn(experiment, visit, stopped_reason(experiment))
            for place, visit in enumerate(visits)
        ]

    def _drawn(self, experiment: Experiment, visit: Visit, draw: Draw) -> Decision | Problem:
        new, earlier = draw
        if not earlier:
            if len(new) >= ASSIGNMENT.size:
                return assigned(experiment, self._signer, new, "deferred" if visit.defers else "policy")
            return self._undrawn(experiment, visit, "limited" if new == LIMITED else "excluded")
        if visit.offer.allows(experiment, earlier[1:]):
            return assigned(experiment, self._signer, earlier[1:], _REASONS[earlier[0]])
        return self._undrawn(experiment, visit, "unavailable")

    def _undrawn(self, experiment: Experiment, visit: Visit | Problem, reason: Reason) -> Decision | Problem:
        if isinstance(visit, Problem):
            return visit
        if visit.forced is not None:
            return uncounted(experiment, self._signer, visit.forced, "forced")
        return uncounted(experiment, self._signer, visit.offer.or_first(experiment.default), reason)


def _visit(experiment: Experiment, choice: Choice) -> Visit | Problem:
    try:
        return visit(experiment, choice)
    except Problem as problem:
        return problem


def stopped_reason(experiment: Experiment) -> Reason:
    return "paused" if experiment.definition.winner is None else "winner"


def assigned(experiment: Experiment, signer: Signer, assignment: bytes, reason: Reason) -> Decision:
    position, segment, _, _, probability = ASSIGNMENT.unpack_from(assignment)
    variant = experiment.definition.variants[position]
    decision_id = signer.decision_id(experiment.id, id_bytes(assignment))
    decision = Decision(
        decision_id, experiment.name, variant.name, variant.payload, probability, reason, reason == "policy"
    )
    return (
        _with_rival(decision, experiment, experiment.rival(position, segment))
        if experiment.is_duel
        else decision
    )


def uncounted(experiment: Experiment, signer: Signer, position: int, reason: Reason) -> Decision:
    variant = experiment.definition.variants[position]
    decision_id = signer.decision_id(experiment.id, NOT_A_TRIAL)
    decision = Decision(decision_id, experiment.name, variant.name, variant.payload, None, reason, False)
    return _with_rival(decision, experiment, None) if experiment.is_duel else decision


def _with_rival(decision: Decision, experiment: Experiment, position: int | None) -> Decision:
    rival = None if position is None else experiment.definition.variants[position]
    decision.rival, decision.rival_payload = (rival.name, rival.payload) if rival else (None, payloads.NULL)
    return decision
