"""Answers /choose: checks each request, has its variant drawn, and words the decision."""

from collections.abc import Sequence

from msgspec.structs import replace

from whicharm.live.calls import Steps, Work
from whicharm.live.definition_cache import Reference
from whicharm.live.drawing import Assigned, Drawer
from whicharm.live.gateway import Gateway
from whicharm.model import payloads
from whicharm.model.enrolment import Ruling, default, enrol
from whicharm.model.experiment import Experiment
from whicharm.model.ids import Signer
from whicharm.model.requests import Choice, Decision, Visit, visit
from whicharm.problems import Problem


class Chooser:
    def __init__(self, gateway: Gateway, drawer: Drawer) -> None:
        self._gateway = gateway
        self._drawer = drawer

    def choose(self, choices: Sequence[Choice | Problem]) -> Work[list[Decision | Problem]]:
        items = [item if isinstance(item, Problem) else (item.request.experiment, item) for item in choices]
        return self._gateway.by_experiment(items, self._choose_in, self._fall_back_in)

    def fall_back(self, choice: Choice) -> Decision | Problem:
        """Answers a request without asking Redis."""
        try:
            return self._fall_back_in(choice.request.experiment, [choice])[0]
        except Problem as problem:
            return problem

    def _choose_in(self, experiment: Experiment, choices: list[Choice]) -> Steps[list[Decision | Problem]]:
        checked = [_check(experiment, choice) for choice in choices]
        visits = [each for each in checked if isinstance(each, Visit)]
        served = iter((yield from self._drawer.draw(experiment, visits)))
        signer = self._gateway.signer
        return [
            decision(experiment, signer, next(served)) if isinstance(each, Visit) else each
            for each in checked
        ]

    def _fall_back_in(
        self, name: Reference, choices: list[Choice], error: Exception | None = None
    ) -> list[Decision | Problem]:
        experiment = self._gateway.definitions.without_redis(name)
        checked = (_check(experiment, choice) for choice in choices)
        return [self._fallback(experiment, each) if isinstance(each, Visit) else each for each in checked]

    def _fallback(self, experiment: Experiment, visit: Visit) -> Decision:
        signer = self._gateway.signer
        # No trial can start, so it does not matter whether chance would have enrolled the visitor.
        ruling = enrol(experiment, visit, signer.hashes(visit.person), lambda: 0.0)
        if ruling is None:
            ruling = default(experiment, visit, "fallback")
        elif ruling.reason != "forced":
            ruling = replace(ruling, reason="fallback")
        return decision(experiment, signer, ruling)


def _check(experiment: Experiment, choice: Choice) -> Visit | Problem:
    try:
        return visit(experiment, choice)
    except Problem as problem:
        return problem


def decision(experiment: Experiment, signer: Signer, served: Assigned | Ruling) -> Decision:
    """Returns the answer to a visit, whether its variant was drawn or was given by an enrolment rule."""
    variants = experiment.definition.variants
    if isinstance(served, Assigned):
        drawn = served.assignment
        variant = variants[drawn.variant]
    else:
        drawn = None
        variant = variants[served.variant]
    answer = Decision(
        signer.decision_id(experiment.id, drawn),
        experiment.name,
        variant.name,
        variant.payload,
        drawn.probability if drawn else None,
        served.reason,
        served.reason == "policy",
    )
    if experiment.is_duel:
        rival = experiment.rival(drawn.variant, drawn.stratum) if drawn else None
        answer.rival = None if rival is None else variants[rival].name
        answer.rival_payload = payloads.NULL if rival is None else variants[rival].payload
    return answer
