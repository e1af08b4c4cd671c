"""Decides which variant each visitor gets, and why."""

from collections.abc import Sequence

from whicharm.live.batches import by_experiment
from whicharm.live.calls import Steps
from whicharm.live.catalogue import Catalogue, Reference
from whicharm.live.drawing import Draw, Drawer
from whicharm.live.store import Store, Unavailable
from whicharm.model.decisions import ChooseRequest, Decision, Reason
from whicharm.model.experiment import Experiment
from whicharm.model.ids import ASSIGNMENT, NOT_A_TRIAL, TRIAL, Signer
from whicharm.model.visits import Visit, visit
from whicharm.problems import Problem


class Chooser:
    def __init__(self, store: Store, catalogue: Catalogue, drawer: Drawer, signer: Signer) -> None:
        self._store = store
        self._catalogue = catalogue
        self._drawer = drawer
        self._signer = signer

    def choose(self, requests: Sequence[ChooseRequest | Problem]) -> list[Decision | Problem]:
        items = [each if isinstance(each, Problem) else (each.experiment, each) for each in requests]
        return by_experiment(self._store, items, self._choose_in)

    def fall_back(self, request: ChooseRequest) -> Decision | Problem:
        try:
            return self._fall_back(request.experiment, [request])[0]
        except Problem as problem:
            return problem

    def _fall_back(self, name: Reference, requests: list[ChooseRequest]) -> list[Decision | Problem]:
        experiment = self._catalogue.without_redis(name)
        return [self._undrawn(experiment, _visit(experiment, each), "fallback") for each in requests]

    def _choose_in(self, name: Reference, requests: list[ChooseRequest]) -> Steps[list[Decision | Problem]]:
        try:
            return (yield from self._catalogue.with_current(name, lambda each: self._decide(each, requests)))
        except Unavailable:
            return self._fall_back(name, requests)

    def _decide(
        self, experiment: Experiment, requests: list[ChooseRequest]
    ) -> Steps[list[Decision | Problem]]:
        visits = [_visit(experiment, each) for each in requests]
        running = experiment.definition.state == "running"
        drawing = {
            place: each
            for place, each in enumerate(visits)
            if running and isinstance(each, Visit) and each.forced is None
        }
        drawn = yield from self._drawer.draw(experiment, list(drawing.values()))
        draws = dict(zip(drawing, drawn, strict=True))
        return [
            self._drawn(experiment, drawing[place], draws[place])
            if place in draws
            else self._undrawn(experiment, each, stopped_reason(experiment))
            for place, each in enumerate(visits)
        ]

    def _drawn(self, experiment: Experiment, visit: Visit, draw: Draw) -> Decision | Problem:
        new, earlier = draw
        if not earlier:
            return (
                assigned(experiment, self._signer, new, "policy")
                if new
                else self._undrawn(experiment, visit, "excluded")
            )
        if visit.offer.allows(experiment, ASSIGNMENT.unpack(earlier)[0]):
            return assigned(experiment, self._signer, earlier, "sticky")
        return self._undrawn(experiment, visit, "unavailable")

    def _undrawn(self, experiment: Experiment, visit: Visit | Problem, reason: Reason) -> Decision | Problem:
        if isinstance(visit, Problem):
            return visit
        if visit.forced is not None:
            return uncounted(experiment, self._signer, visit.forced, "forced")
        return uncounted(experiment, self._signer, visit.offer.or_first(experiment.default), reason)


def _visit(experiment: Experiment, request: ChooseRequest) -> Visit | Problem:
    try:
        return visit(experiment, request)
    except Problem as problem:
        return problem


def stopped_reason(experiment: Experiment) -> Reason:
    return "paused" if experiment.definition.winner is None else "winner"


def assigned(experiment: Experiment, signer: Signer, assignment: bytes, reason: Reason) -> Decision:
    position, _, _, _, probability = ASSIGNMENT.unpack(assignment)
    variant = experiment.definition.variants[position]
    decision_id = signer.decision_id(experiment.id, assignment[: TRIAL.size])
    return Decision(
        decision_id, experiment.name, variant.name, variant.payload, probability, reason, reason == "policy"
    )


def uncounted(experiment: Experiment, signer: Signer, position: int, reason: Reason) -> Decision:
    variant, decision_id = (
        experiment.definition.variants[position],
        signer.decision_id(experiment.id, NOT_A_TRIAL),
    )
    return Decision(decision_id, experiment.name, variant.name, variant.payload, None, reason, False)
