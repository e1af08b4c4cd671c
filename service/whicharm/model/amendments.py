"""Changing a definition: how a patch applies, and which changes alter what past trials mean."""

import operator
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Raw, Struct

from whicharm.model import definition, retirement, validation
from whicharm.model.clock import to_ms
from whicharm.model.definition import Definition, Label, Layer, Name, Prior, Variant, metric_path
from whicharm.model.experiment import Experiment
from whicharm.model.names import check_new_names
from whicharm.model.overrides import check_overrides
from whicharm.problems import Problem, invalid

Fields = dict[str, Any]
# The fields that only people read, and which can change even once an experiment is archived.
NOTES = ("description", "tags")


def _patch_of(name: str, whole: type[Struct]) -> Any:
    """Returns a struct type with the fields of `whole`, in which optional fields default to UNSET."""
    fields = [
        (field.name, field.type) if field.required else (field.name, field.type, UNSET)
        for field in msgspec.structs.fields(whole)
    ]
    return msgspec.defstruct(name, fields, forbid_unknown_fields=True)


VariantPatch: Any = _patch_of("VariantPatch", Variant)
VariantPatches = Annotated[list[Label | VariantPatch], Meta(max_length=definition.MAX_LISTED)]
MetricPatch: Any = _patch_of("MetricPatch", definition.MetricDraft)
MetricPatches = Annotated[list[Name | MetricPatch], Meta(max_length=definition.MAX_METRICS)]


class _PatchedLists(Struct):
    variants: VariantPatches = []
    metrics: MetricPatches = []


def amend(experiment: Experiment, patch: Any, now_ms: int) -> Definition:
    """Applies a PATCH body to an experiment's definition, and returns the validated result."""
    current, given = experiment.definition, validation.convert(patch, _PatchedLists)
    variant_patches = _as_fields(given.variants)
    retirement.check_names(experiment, variant_patches)
    fields = msgspec.to_builtins(current, builtin_types=[Raw])
    if current.state == "archived" and patch.get("state", "archived") != "archived":
        raise _archived()
    if patch.get("state") in ("running", "paused") and current.state == "concluded":
        # Clear whatever would conclude it again at once.
        fields |= {"winner": None, "auto_conclude": False}
        if _has_ended(current, now_ms):
            fields["ends_at"] = None
    fields = _patch_metric(fields, patch) | {
        "variants": _merge("variants", fields["variants"], variant_patches, operator.or_),
        "metrics": _merge("metrics", fields["metrics"], _as_fields(given.metrics), _patch_further_metric),
    }
    if fields["control"] is None:
        fields["control"] = current.control
    amended = definition.with_payloads_of(definition.define(fields), current)
    check_new_names(amended, current)
    check_overrides(amended)
    retirement.check_change(experiment, amended)
    if patch.get("control") not in (None, current.control, amended.control):
        raise invalid("control", f"must not be a retired variant, as {patch['control']!r} is.")
    if patch.get("public") is None:
        amended = msgspec.structs.replace(amended, public=current.public)
    if set(current.segments) <= set(amended.segments):
        # Trials store their segment's position, so existing segments keep their order.
        segments = tuple(dict.fromkeys(current.segments + amended.segments))
        amended = msgspec.structs.replace(amended, segments=segments)
    if amended.ends_at != current.ends_at:
        check_end(amended, now_ms)
    if amended.name != current.name:
        raise invalid("name", "cannot change. Create a new experiment under the new name.")
    if amended.kind != current.kind:
        # Even before any trial, a deferred decision's id may be out, and it would be misread.
        raise invalid("kind", "cannot change. Create a new experiment instead.")
    if current.state == "archived" and differences(current, amended).keys() - NOTES:
        raise _archived()
    restated = {item["name"] for item in variant_patches if "prior" in item}
    variants = (
        variant if variant.name in restated else _in_new_range(variant, place, current, amended)
        for place, variant in enumerate(amended.variants)
    )
    return msgspec.structs.replace(amended, variants=tuple(variants))


def patch_to_match(
    experiment: Experiment, wanted: Fields, read_retired: Callable[[Collection[str]], Mapping[str, Variant]]
) -> Fields:
    """Returns a patch that sets the fields given in `wanted`, apart from state and winner.

    Variants and metrics cannot be removed. So if `wanted` lists them, the patch disables each variant that
    the list omits, and turns off the guardrail of each metric that it omits. `read_retired` returns the
    retired variants among some names.
    """
    current, given = experiment.definition, validation.convert(wanted, _PatchedLists)
    if "variants" in wanted:
        variants = _as_fields(given.variants)
        retired = read_retired([each["name"] for each in variants])
        open_ones = [each for each in variants if not retirement.is_settled(experiment, each, retired)]
        wanted = wanted | {"variants": open_ones}
    patch = {field: value for field, value in wanted.items() if field not in ("state", "winner")}
    if isinstance(patch.get("control"), str) and patch["control"] in experiment.retired_names:
        del patch["control"]
    if isinstance(overrides := patch.get("overrides"), dict):
        # They went with their variant, and a file may go on listing both.
        marked = {each["name"] for each in _as_fields(given.variants) if each.get("retired")}
        patch["overrides"] = {
            user_id: name
            for user_id, name in overrides.items()
            if not (isinstance(name, str) and (name in marked or name in experiment.retired_names))
        }
    for field, switch in (("variants", "enabled"), ("metrics", "guardrail")):
        if field in wanted:
            listed = {item if isinstance(item, str) else item.name for item in getattr(given, field)}
            unlisted = (item.name for item in getattr(current, field) if item.name not in listed)
            patch[field] = [*wanted[field], *({"name": name, switch: False} for name in unlisted)]
    if "metrics" in patch and patch.get("window_seconds", current.window_seconds) == current.window_seconds:
        # A window that is stated as it stands is no difference.
        following = {each.name: each.window_seconds for each in current.metrics if each.follows_window}
        patch["metrics"] = [
            {"follows_window": True} | item
            if isinstance(item, dict) and following.get(item["name"], 0) == item.get("window_seconds")
            else item
            for item in patch["metrics"]
        ]
    return patch


def _patch_metric(stored: Fields, patch: Fields) -> Fields:
    """Applies a patch to a metric's fields. A mean has no `missing_reward` to inherit or to hand on."""
    has_mean = "mean" in (stored["aggregate"], patch.get("aggregate"))
    return stored | ({"missing_reward": None} if has_mean else {}) | patch


def _patch_further_metric(stored: Fields, patch: Fields) -> Fields:
    """Like `_patch_metric`. A metric that is to follow the experiment's window is left without its own."""
    fields = _patch_metric(stored, patch)
    if "window_seconds" in patch:
        fields["follows_window"] = patch.get("follows_window")
    if fields["follows_window"] and fields["window_seconds"] == stored["window_seconds"]:
        fields["window_seconds"] = None
    return fields


def _archived() -> Problem:
    detail = "An archived experiment is final, but for its `description` and `tags`. Create a new one."
    return Problem(409, "archived", detail, "state")


def _in_new_range(variant: Variant, place: int, old: Definition, new: Definition) -> Variant:
    """Refits the variant's prior to a new reward range, keeping its mean and variance in user units."""
    if variant.prior is None or old.reward_range == new.reward_range:
        return variant
    (old_low, old_high), (low, high) = old.reward_range, new.reward_range
    shrink, size = (old_high - old_low) / (high - low), variant.prior.alpha + variant.prior.beta
    old_mean = variant.prior.alpha / size
    added_below = old_low - low if new.direction == "higher" else high - old_high
    mean = added_below / (high - low) + shrink * old_mean
    size = mean * (1 - mean) * (size + 1) / (shrink**2 * old_mean * (1 - old_mean)) - 1
    least, most = definition.MIN_PSEUDOCOUNT, definition.MAX_PSEUDOCOUNT
    if (low > old_low or high < old_high) and not (0 < mean < 1 and size * min(mean, 1 - mean) >= least):
        complaint = (
            "expects rewards outside the new `reward_range`. Give a new one with this change, or none."
        )
        raise invalid(f"variants[{place}].prior", complaint)
    size = min(size, most / max(mean, 1 - mean))
    alpha, beta = (min(max(size * share, least), most) for share in (mean, 1 - mean))
    return msgspec.structs.replace(variant, prior=Prior(alpha, beta))


def differences(old: Definition, new: Definition) -> dict[str, Any]:
    """Returns the patch that turns `old` into `new`."""
    fields = msgspec.structs.asdict(new)
    changed = {field: value for field, value in fields.items() if value != getattr(old, field)}
    for field in changed.keys() & {"variants", "metrics"}:
        known = {item.name: item for item in getattr(old, field)}
        gone = known.keys() - {item.name for item in changed[field]}
        changed[field] = [item for item in changed[field] if item != known.get(item.name)]
        changed[field] += [{"name": name, "retired": True} for name in known if name in gone]
    return changed


def objection(old: Definition, new: Definition) -> Problem | None:
    """Returns the Problem to raise for this change if the experiment has trials, or None.

    Whether a range or a window can be narrowed depends on the rewards, so `admin/changes.py` checks that.
    """
    if old.metric != new.metric:
        instead = f"Rewards that are still sent as {old.metric!r} would be lost, so keep that name."
        return Problem(
            409, "has_trials", f"`metric` cannot change after the first visitor. {instead}", "metric"
        )
    payloads = {variant.name: variant.payload for variant in new.variants}
    for before in old.variants:
        if before.payload != payloads.get(before.name, before.payload):
            return _has_trials("payload", f"Add a new variant and disable {before.name!r} instead.")
    if new.segments[: len(old.segments)] != old.segments:
        instead = "Keep each segment in the list, and stop sending those you are done with."
        return _has_trials("segments", instead)
    if old.features and not new.features:
        return _has_trials("features", "Keep one at least: the visitors so far were served by their context.")
    if old.layer != new.layer and not _widens_layer(old.layer, new.layer):
        instead = "Its range can only be widened, and is held until the experiment is archived."
        return _has_trials("layer", instead)
    if old.planned_trials != new.planned_trials:
        return _has_trials("planned_trials", "A look that is planned after seeing results is not valid.")
    for position, (earlier, later) in enumerate(zip(old.all_metrics, new.all_metrics, strict=False)):
        path = metric_path(position)
        remedy = "add a new metric" if position else "create a new experiment"
        if later.delivery_seconds < earlier.delivery_seconds:
            instead = f"It can only be widened; for a shorter one, {remedy}."
            return _has_trials(f"{path}delivery_seconds", instead)
        for field in ("aggregate", "missing_reward", "direction"):
            if getattr(earlier, field) != getattr(later, field):
                return _has_trials(f"{path}{field}", f"{remedy.capitalize()} instead.")
    return None


def is_compatible(old: Experiment, new: Experiment) -> bool:
    """Returns whether trials under `old` mean the same under `new`. After a restore they may not.

    Ranges and windows may differ either way: such a change has a new generation, which corrects the counts.
    """
    names = [metric.name for metric in old.metrics]
    keeps_metrics = [metric.name for metric in new.metrics[: len(names)]] == names
    keeps_variants = old.id_count <= new.id_count and all(
        variant_id in old.variants and old.variants[variant_id].payload == variant.payload
        for variant_id, variant in new.variants.items()
        if variant_id < old.id_count
    )
    return keeps_variants and keeps_metrics and objection(old.definition, new.definition) is None


def _widens_layer(old: Layer | None, new: Layer | None) -> bool:
    return bool(old and new and old.name == new.name and new.start <= old.start and old.end <= new.end)


def check_end(new: Definition, now_ms: int) -> None:
    if _has_ended(new, now_ms):
        raise invalid("ends_at", "is in the past. Give a later time, or end the experiment now.")


def _has_ended(planned: Definition, now_ms: int) -> bool:
    return planned.ends_at is not None and to_ms(planned.ends_at) <= now_ms


def _has_trials(field: str, instead: str) -> Problem:
    detail = f"This change to `{field}` would alter what the results so far mean. {instead}"
    return Problem(409, "has_trials", detail, field)


def _as_fields(given: list[Any]) -> list[Fields]:
    return [
        {"name": item} if isinstance(item, str) else msgspec.to_builtins(item, builtin_types=[Raw])
        for item in given
    ]


def _merge(
    field: str, current: list[Fields], patches: list[Fields], apply: Callable[[Fields, Fields], Fields]
) -> list[Fields]:
    """Applies patches to the variants or metrics of the same name. A patch with a new name is appended."""
    if len({patch["name"] for patch in patches}) < len(patches):
        raise invalid(field, f"names a {field.removesuffix('s')} more than once.")
    by_name = {patch["name"]: patch for patch in patches}
    stored = [apply(item, by_name.pop(item["name"], {})) for item in current]
    return [*stored, *by_name.values()]
