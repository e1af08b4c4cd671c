"""Changing a definition: how a patch applies, and which changes alter what past trials mean."""

from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from whicharm.model import validation
from whicharm.model.clock import to_ms
from whicharm.model.definition import (
    MAX_PSEUDOCOUNT,
    MAX_VARIANTS,
    MIN_PSEUDOCOUNT,
    Definition,
    Label,
    Prior,
    Variant,
    define,
    with_payloads_of,
)
from whicharm.model.validation import means
from whicharm.problems import Problem, invalid


class VariantPatch(Struct, forbid_unknown_fields=True):
    name: Annotated[Label, means("Unique in the experiment.")]
    payload: Annotated[Any, means("Up to 16 KiB, returned with each decision.")] = UNSET
    prior: Annotated[Prior | UnsetType | None, means("A Beta prior, for the Thompson policies.")] = UNSET
    enabled: Annotated[bool | UnsetType, means("Whether it can be drawn.")] = UNSET


VariantPatches = Annotated[list[Label | VariantPatch], Meta(max_length=MAX_VARIANTS)]


class _PatchedVariants(Struct):
    variants: VariantPatches = []


def amend(current: Definition, patch: Any, now_ms: int) -> Definition:
    given = validation.convert(patch, _PatchedVariants).variants
    fields = msgspec.to_builtins(current, builtin_types=[Raw])
    if current.state == "archived" and patch.get("state", "archived") != "archived":
        raise _archived()
    if patch.get("state") in ("running", "paused") and current.state == "concluded":
        # Clear whatever would conclude it again at once.
        fields |= {"winner": None, "auto_conclude": False}
        if _has_ended(current, now_ms):
            fields["ends_at"] = None
    amended = with_payloads_of(
        define(fields | patch | {"variants": _merge(fields["variants"], given)}), current
    )
    if amended.public is None:
        amended = msgspec.structs.replace(amended, public=current.public)
    if set(current.segments) <= set(amended.segments):
        # Trials store their segment's position, so existing segments keep their order.
        segments = tuple(dict.fromkeys(current.segments + amended.segments))
        amended = msgspec.structs.replace(amended, segments=segments)
    if amended.ends_at != current.ends_at:
        check_end(amended, now_ms)
    if amended.name != current.name:
        raise invalid("name", "cannot change. Create a new experiment under the new name.")
    if current.state == "archived" and differences(current, amended):
        raise _archived()
    restated = {item.name for item in given if isinstance(item, VariantPatch) and item.prior is not UNSET}
    variants = (
        variant if variant.name in restated else _in_wider_range(variant, current, amended)
        for variant in amended.variants
    )
    return msgspec.structs.replace(amended, variants=tuple(variants))


def _archived() -> Problem:
    return Problem(409, "archived", "An archived experiment is final. Create a new one.", "state")


def _in_wider_range(variant: Variant, old: Definition, new: Definition) -> Variant:
    """Refits the variant's prior to a widened reward range, keeping its mean and variance in user units."""
    if variant.prior is None or old.reward_range == new.reward_range or _narrows_range(old, new):
        return variant
    (old_low, old_high), (low, high) = old.reward_range, new.reward_range
    shrink, size = (old_high - old_low) / (high - low), variant.prior.alpha + variant.prior.beta
    old_mean = variant.prior.alpha / size
    mean = (old_low - low) / (high - low) + shrink * old_mean
    size = mean * (1 - mean) * (size + 1) / (shrink**2 * old_mean * (1 - old_mean)) - 1
    size = min(size, MAX_PSEUDOCOUNT / max(mean, 1 - mean))
    alpha, beta = (min(max(size * share, MIN_PSEUDOCOUNT), MAX_PSEUDOCOUNT) for share in (mean, 1 - mean))
    return msgspec.structs.replace(variant, prior=Prior(alpha, beta))


def differences(old: Definition, new: Definition) -> dict[str, Any]:
    """Returns the patch that turns `old` into `new`."""
    fields = msgspec.structs.asdict(new)
    changed = {field: value for field, value in fields.items() if value != getattr(old, field)}
    if "variants" in changed:
        known = {variant.name: variant for variant in old.variants}
        changed["variants"] = [variant for variant in new.variants if variant != known.get(variant.name)]
    return changed


def objection(old: Definition, new: Definition) -> Problem | None:
    """Returns the Problem that refuses this change once there are trials, or None if it is safe."""
    for before, after in zip(old.variants, new.variants, strict=False):
        if before.payload != after.payload:
            return _has_trials("payload", f"Add a new variant and disable {before.name!r} instead.")
    if _narrows_range(old, new):
        instead = "It can only be widened; for a narrower one, create a new experiment."
        return _has_trials("reward_range", instead)
    if new.window_seconds < old.window_seconds:
        instead = "It can only be widened; for a shorter one, create a new experiment."
        return _has_trials("window_seconds", instead)
    if new.segments[: len(old.segments)] != old.segments:
        instead = "Keep each segment in the list, and stop sending those you are done with."
        return _has_trials("segments", instead)
    for field in ("missing_reward", "aggregate"):
        if getattr(old, field) != getattr(new, field):
            return _has_trials(field, "Create a new experiment instead.")
    return None


def is_compatible(old: Definition, new: Definition) -> bool:
    """Returns whether trials under `old` keep their meaning under `new`. After a restore they may not."""
    return len(old.variants) <= len(new.variants) and objection(old, new) is None


def _narrows_range(old: Definition, new: Definition) -> bool:
    (old_low, old_high), (low, high) = old.reward_range, new.reward_range
    return low > old_low or high < old_high


def needs_recount(old: Definition, new: Definition) -> bool:
    return (old.reward_range, old.window_seconds) != (new.reward_range, new.window_seconds)


def check_end(definition: Definition, now_ms: int) -> None:
    if _has_ended(definition, now_ms):
        raise invalid("ends_at", 'is in the past. To end an experiment now, set `"state": "concluded"`.')


def _has_ended(definition: Definition, now_ms: int) -> bool:
    return definition.ends_at is not None and to_ms(definition.ends_at) <= now_ms


def _has_trials(field: str, instead: str) -> Problem:
    detail = f"This change to `{field}` would alter what the trials so far mean. {instead}"
    return Problem(409, "has_trials", detail, field)


def _merge(current: list[dict[str, Any]], given: list[str | VariantPatch]) -> list[dict[str, Any]]:
    patches = [VariantPatch(item) if isinstance(item, str) else item for item in given]
    if len({patch.name for patch in patches}) < len(patches):
        raise invalid("variants", "names a variant more than once.")
    merged = {variant["name"]: variant for variant in current}
    for patch in patches:
        merged[patch.name] = merged.get(patch.name, {}) | msgspec.to_builtins(patch, builtin_types=[Raw])
    return list(merged.values())
