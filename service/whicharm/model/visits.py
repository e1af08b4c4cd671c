"""A request to /choose, checked against its experiment."""

from typing import NamedTuple

from whicharm.model.decisions import Choice, as_text
from whicharm.model.experiment import Experiment
from whicharm.problems import invalid, unknown_experiment


class Offer(NamedTuple):
    """Requests with the same offer draw from the same allocation."""

    segment: int = 0
    eligible: tuple[int, ...] | None = None  # None for all the enabled variants

    def allows(self, experiment: Experiment, variant: int) -> bool:
        return bool(experiment.enabled[variant]) if self.eligible is None else variant in self.eligible

    def or_first(self, variant: int) -> int:
        return variant if self.eligible is None or variant in self.eligible else self.eligible[0]


class Visit(NamedTuple):
    user_id: str | None
    offer: Offer
    forced: int | None
    address: bytes | None


_PLAIN = Offer()


def visit(experiment: Experiment, choice: Choice) -> Visit:
    request, address, shares_context = choice
    if address is not None and not experiment.admits_public_keys:
        raise unknown_experiment(experiment.name)
    user_id, segment = as_text(request.user_id, "user_id"), request.segment
    if request.force is not None:
        return Visit(user_id, _PLAIN, _variant(experiment, request.force, "force"), address)
    if shares_context and not (experiment.segments and experiment.definition.state == "running"):
        segment = None
    if segment is None and request.eligible is None and not experiment.segments:
        return Visit(user_id, _PLAIN, None, address)
    return Visit(
        user_id, Offer(_segment(experiment, segment), _eligible(experiment, request.eligible)), None, address
    )


def _variant(experiment: Experiment, name: str, field: str) -> int:
    if name not in experiment.positions:
        raise invalid(field, f"must name a variant of this experiment; {name!r} is none.")
    return experiment.positions[name]


def _segment(experiment: Experiment, name: str | None) -> int:
    if name is None and experiment.segments and experiment.definition.state == "running":
        raise invalid("segment", "is required, since this experiment has `segments`.")
    if name is not None and name not in experiment.segments:
        raise invalid("segment", f"must be one of this experiment's `segments`; {name!r} is not.")
    return 0 if name is None else experiment.segments[name]


def _eligible(experiment: Experiment, names: list[str] | None) -> tuple[int, ...] | None:
    if names is None:
        return None
    named = {_variant(experiment, name, "eligible") for name in names}
    if eligible := tuple(sorted(variant for variant in named if experiment.enabled[variant])):
        return eligible
    raise invalid("eligible", "names only disabled variants, so none can be served.")
