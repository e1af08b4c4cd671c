"""Decides whether a visit may start a trial, and what it is served if it may not.

The rules are pure functions, tried in order, and the first that applies decides. To add a rule, write a
function like those below and give it its place in `RULES`.
"""

import hashlib
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from whicharm.model.experiment import Experiment
from whicharm.model.overrides import override_of
from whicharm.model.requests import Reason, Visit

Chance = Callable[[], float]  # returns a random number in [0, 1)


class Ruling(Struct, frozen=True, gc=False):
    """The outcome for a visit that starts no trial: the reason, and the id of the variant to serve."""

    reason: Reason
    variant: int
    keeps_trial: bool  # whether a user who already has a trial is served that trial's variant instead
    has_placeholder_id: bool = False
    lacked: tuple[str, ...] | None = None  # if a running experiment's audience ruled: see `Audience.excludes`
    with_trial: "Ruling | None" = None  # what such a user gets, if it is not their trial's variant


def enrol(experiment: Experiment, visit: Visit, anchor: bytes, chance: Chance) -> Ruling | None:
    """Returns the ruling of the first rule that applies, or None if the visit may start a trial.

    `anchor` is the person's `Identity.anchor`, which is empty for nobody. `chance` then stands in for it.
    """
    for rule in RULES:
        ruling = rule(experiment, visit, anchor, chance)
        if ruling:
            return ruling
    return None


def default(experiment: Experiment, visit: Visit, reason: Reason, keeps_trial: bool = True) -> Ruling:
    """Returns a ruling for the default variant or, if that is not eligible, the first eligible one."""
    return Ruling(reason, visit.offer.or_first(experiment.default), keeps_trial)


def is_personal(experiment: Experiment) -> bool:
    """Returns whether users who have no trial can get different variants without a draw."""
    definition = experiment.definition
    return bool(definition.overrides or (definition.audience and definition.winner))


def enrolment_hash(salt: bytes, anchor: bytes) -> float:
    """Maps a person's `Identity.anchor` to a fixed number in [0, 1).

    The salt is an experiment's id or a layer's name. Different salts give independent numbers.
    """
    digest = hashlib.blake2s(salt + anchor, digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def _forced(experiment: Experiment, visit: Visit, anchor: bytes, chance: Chance) -> Ruling | None:
    return None if visit.forced is None else Ruling("forced", visit.forced, keeps_trial=False)


def _overridden(experiment: Experiment, visit: Visit, anchor: bytes, chance: Chance) -> Ruling | None:
    # Overrides end with archiving, since they could never be taken back afterwards.
    if not experiment.definition.overrides or experiment.definition.state == "archived":
        return None
    if (variant := override_of(experiment, visit)) is None:
        return None
    if visit.offer.or_first(variant) != variant:
        return Ruling("unavailable", visit.offer.or_first(experiment.control), keeps_trial=False)
    return Ruling("forced", variant, keeps_trial=False)


def _not_running(experiment: Experiment, visit: Visit, anchor: bytes, chance: Chance) -> Ruling | None:
    if experiment.definition.state == "running":
        return None
    if experiment.definition.winner is None:
        return default(experiment, visit, "paused", keeps_trial=False)
    winner = default(experiment, visit, "winner", keeps_trial=False)
    if experiment.audience is None or experiment.audience.excludes(visit.sent_context or {}) is None:
        return winner
    # A user with a trial stays in the audience, for as long as Redis knows of them.
    outside = Ruling("excluded", visit.offer.or_first(experiment.control), keeps_trial=False)
    may_have_trial = anchor and experiment.definition.state == "concluded"
    return replace(outside, keeps_trial=True, with_trial=winner) if may_have_trial else outside


def _placeholder_id(experiment: Experiment, visit: Visit, anchor: bytes, chance: Chance) -> Ruling | None:
    if anchor or visit.person.user_id is None:
        return None
    return replace(default(experiment, visit, "excluded"), has_placeholder_id=True)


def _outside_layer(experiment: Experiment, visit: Visit, anchor: bytes, chance: Chance) -> Ruling | None:
    layer = experiment.definition.layer
    if layer is None or layer.start <= enrolment_hash(f"layer {layer.name}".encode(), anchor) < layer.end:
        return None
    return default(experiment, visit, "excluded")


def _outside_traffic(experiment: Experiment, visit: Visit, anchor: bytes, chance: Chance) -> Ruling | None:
    traffic = experiment.definition.traffic
    if traffic == 1:
        return None
    place = enrolment_hash(experiment.id.to_bytes(8), anchor) if anchor else chance()
    return None if place < traffic else default(experiment, visit, "excluded")


def _outside_audience(experiment: Experiment, visit: Visit, anchor: bytes, chance: Chance) -> Ruling | None:
    audience = experiment.audience
    if audience is None or (lacked := audience.excludes(visit.sent_context or {})) is None:
        return None
    return Ruling("excluded", visit.offer.or_first(experiment.control), keeps_trial=True, lacked=lacked)


# The audience comes last, so that its health check sees all who pass it, and not only a share of them.
RULES = (
    *(_forced, _overridden, _not_running),
    *(_placeholder_id, _outside_layer, _outside_traffic, _outside_audience),
)
