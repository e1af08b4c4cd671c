"""Overrides: the user ids that are always served one variant. The ids are personal data."""

from collections.abc import Collection
from typing import TypeVar

from msgspec import UNSET
from msgspec.structs import replace

from whicharm.model.definition import Definition
from whicharm.model.experiment import Experiment
from whicharm.model.requests import PLACEHOLDERS, Visit
from whicharm.problems import invalid

AnyDefinition = TypeVar("AnyDefinition", bound=Definition)


def override_of(experiment: Experiment, visit: Visit) -> int | None:
    """Returns the id of the variant that is set for the account sent, the device sent, or a linked id."""
    overrides = experiment.definition.overrides
    for own_id in (visit.person.user_id, visit.person.device_id):
        if own_id in overrides:
            return experiment.variant_ids[overrides[own_id]]
    return visit.linked_override


def check_overrides(definition: Definition) -> None:
    if unknown := set(definition.overrides.values()) - {variant.name for variant in definition.variants}:
        complaint = f"must give each user id one of the `variants`; {min(unknown)!r} is none."
        raise invalid("overrides", complaint)
    if placeholders := PLACEHOLDERS.intersection(definition.overrides):
        raise invalid("overrides", f"lists {min(placeholders)!r}, which is a placeholder and nobody's id.")


def concealed(definition: AnyDefinition) -> AnyDefinition:
    """Returns the definition to encode for a key that may not see user ids: it has no `overrides` at all."""
    return replace(definition, overrides=UNSET)


def without_ids(definition: Definition, user_ids: Collection[str]) -> Definition:
    kept = {user_id: name for user_id, name in definition.overrides.items() if user_id not in user_ids}
    return replace(definition, overrides=kept)


def as_after_erasures(submitted: Definition, stored: Definition, erased: int) -> Definition:
    """Returns `submitted` without the overrides that `stored` lacks, if `erased` ids can account for them.

    Only their number is known, since nothing may be kept of an erased id.
    """
    extra = submitted.overrides.keys() - stored.overrides.keys()
    return without_ids(submitted, extra) if len(extra) <= erased else submitted
