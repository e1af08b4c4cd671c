"""Decides whether a visit may start a trial, and what it is served if it may not.

The rules are pure functions, tried in order, and the first that applies decides. To add a rule, write a
function like those below and give it its place in `RULES`.
"""

import hashlib
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from whicharm.model.experiment import Experiment
from whicharm.model.requests import Reason, Visit

Chance = Callable[[], float]  # returns a random number in [0, 1)


class Ruling(Struct, frozen=True, gc=False):
    """The outcome for a visit that starts no trial: the reason, and the id of the variant to serve."""

    reason: Reason
    variant: int
    keeps_trial: bool  # whether a user who already has a trial is served that trial's variant instead
    has_placeholder_id: bool = False


def enrol(experiment: Experiment, visit: Visit, hashes: bytes, chance: Chance) -> Ruling | None:
    """Returns the ruling of the first rule that applies, or None if the visit may start a trial.

    `hashes` is the person's `Identity.anchor`. `chance` gives a random number, for a visit with no user.
    """
    for rule in RULES:
        ruling = rule(experiment, visit, hashes, chance)
        if ruling:
            return ruling
    return None


def default(experiment: Experiment, visit: Visit, reason: Reason, keeps_trial: bool = True) -> Ruling:
    """Returns a ruling for the default variant or, if that is not eligible, the first eligible one."""
    return Ruling(reason, visit.offer.or_first(experiment.default), keeps_trial)


def enrolment_hash(salt: bytes, hashes: bytes) -> float:
    """Maps a person's `Identity.anchor` to a fixed number in [0, 1).

    The salt is an experiment's id or a layer's name. Different salts give independent numbers.
    """
    digest = hashlib.blake2s(salt + hashes, digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def _forced(experiment: Experiment, visit: Visit, hashes: bytes, chance: Chance) -> Ruling | None:
    return None if visit.forced is None else Ruling("forced", visit.forced, keeps_trial=False)


def _not_running(experiment: Experiment, visit: Visit, hashes: bytes, chance: Chance) -> Ruling | None:
    if experiment.definition.state == "running":
        return None
    reason: Reason = "paused" if experiment.definition.winner is None else "winner"
    return default(experiment, visit, reason, keeps_trial=False)


def _placeholder_id(experiment: Experiment, visit: Visit, hashes: bytes, chance: Chance) -> Ruling | None:
    if hashes or visit.person.user_id is None:
        return None
    return replace(default(experiment, visit, "excluded"), has_placeholder_id=True)


def _outside_layer(experiment: Experiment, visit: Visit, hashes: bytes, chance: Chance) -> Ruling | None:
    layer = experiment.definition.layer
    if layer is None or layer.start <= enrolment_hash(f"layer {layer.name}".encode(), hashes) < layer.end:
        return None
    return default(experiment, visit, "excluded")


def _outside_traffic(experiment: Experiment, visit: Visit, hashes: bytes, chance: Chance) -> Ruling | None:
    traffic = experiment.definition.traffic
    if traffic == 1:
        return None
    place = enrolment_hash(experiment.id.to_bytes(8), hashes) if hashes else chance()
    return None if place < traffic else default(experiment, visit, "excluded")


RULES = (_forced, _not_running, _placeholder_id, _outside_layer, _outside_traffic)
