"""Changing a definition: how a patch applies, and which changes alter what past trials mean."""

from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from whicharm.model import validation
from whicharm.model.definition import MAX_VARIANTS, Definition, Label, Prior, canonical, define
from whicharm.problems import Problem, invalid


class VariantPatch(Struct, forbid_unknown_fields=True):
    name: Label
    payload: Any = UNSET
    prior: Prior | UnsetType | None = UNSET
    enabled: bool | UnsetType = UNSET


VariantPatches = Annotated[list[Label | VariantPatch], Meta(max_length=MAX_VARIANTS)]


class _PatchedVariants(Struct):
    variants: VariantPatches = []


def amend(current: Definition, patch: Any) -> Definition:
    given = validation.convert(patch, _PatchedVariants).variants
    fields = msgspec.to_builtins(current)
    if patch.get("state") in ("running", "paused"):
        fields["winner"] = None
    amended = define(fields | patch | {"variants": _merge(fields["variants"], given)})
    if amended.name != current.name:
        raise invalid("name", "cannot change. Create a new experiment under the new name.")
    if current.state == "archived" and differences(current, amended):
        raise Problem(409, "archived", "An archived experiment is final. Create a new one.", "state")
    return amended


def differences(old: Definition, new: Definition) -> dict[str, Any]:
    """The patch that leads from one to the other."""
    changed = {
        field: value
        for field, value in msgspec.structs.asdict(new).items()
        if canonical(value) != canonical(getattr(old, field))
    }
    if "variants" in changed:
        known = {canonical(variant) for variant in old.variants}
        changed["variants"] = [variant for variant in new.variants if canonical(variant) not in known]
    return changed


def objection(old: Definition, new: Definition) -> Problem | None:
    """Why this change must be refused if there are trials."""
    for before, after in zip(old.variants, new.variants, strict=False):
        if canonical(before.payload) != canonical(after.payload):
            return _has_trials("payload", f"Add a new variant and disable {before.name!r} instead.")
    for field in ("reward_range", "missing_reward", "window_seconds"):
        if getattr(old, field) != getattr(new, field):
            return _has_trials(field, "Create a new experiment instead.")
    return None


def _has_trials(field: str, instead: str) -> Problem:
    detail = f"This change to `{field}` would alter what the trials so far mean. {instead}"
    return Problem(409, "has_trials", detail, field)


def _merge(current: list[dict[str, Any]], given: list[str | VariantPatch]) -> list[dict[str, Any]]:
    patches = [VariantPatch(each) if isinstance(each, str) else each for each in given]
    if len({patch.name for patch in patches}) < len(patches):
        raise invalid("variants", "names a variant more than once.")
    merged = {variant["name"]: variant for variant in current}
    for patch in patches:
        merged[patch.name] = merged.get(patch.name, {}) | msgspec.to_builtins(patch)
    return list(merged.values())
