"""JSON Schemas from the Structs that check requests and shape replies."""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct

from whicharm.model.amendments import MetricPatches, VariantPatches
from whicharm.model.definition import Definition, Draft, MetricDefinition
from whicharm.model.requests import Batch, ChooseRequest, Decision, Outcome, RewardRequest
from whicharm.model.validation import means
from whicharm.reports.reader import ListedExperiment
from whicharm.web.messages import Failure

Schema = dict[str, Any]

REFERENCE = "#/components/schemas/{name}"


class ChooseBatch(Batch[ChooseRequest]):
    pass


class RewardBatch(Batch[RewardRequest]):
    pass


def _results(name: str, answer: type[Struct]) -> type[Struct]:
    # msgspec has no union of untagged Structs.
    either = {"anyOf": [{"$ref": REFERENCE.format(name=kind.__name__)} for kind in (answer, Failure)]}
    item: Any = Annotated[Any, Meta(extra_json_schema=either)]
    return msgspec.defstruct(name, [("results", list[item])])


Decisions = _results("Decisions", Decision)
Outcomes = _results("Outcomes", Outcome)

_BY_NAME = means("By name: new ones are added, those left out stay.")
_PATCHES: dict[str, Any] = {
    "variants": Annotated[VariantPatches, _BY_NAME],
    "metrics": Annotated[MetricPatches, _BY_NAME],
}
_PATCH_FIELDS = [
    (field.name, _PATCHES.get(field.name, field.type), UNSET) for field in msgspec.structs.fields(Draft)
]
Patch = msgspec.defstruct("Patch", _PATCH_FIELDS, forbid_unknown_fields=True)


def components(kinds: Iterable[type]) -> dict[str, Schema]:
    """Returns the schemas of these types, and of all types nested in them, by name."""
    schemas = msgspec.json.schema_components([*kinds, Failure], ref_template=REFERENCE)[1]
    _make_patterns_portable(schemas)
    # A reply has every field, also those that a request may leave out.
    for kind in (Definition, ListedExperiment, MetricDefinition):
        schemas[kind.__name__]["required"] = list(kind.__struct_fields__)
    return schemas


def portable(pattern: str) -> str:
    """Drops the look-ahead after `$`: JSON Schema does not need it, and many tools cannot read it."""
    return pattern.removesuffix(r"(?!\n)")


def _make_patterns_portable(part: object) -> None:
    if isinstance(part, dict) and "pattern" in part:
        part["pattern"] = portable(part["pattern"])
    elif isinstance(part, dict | list):
        for child in part.values() if isinstance(part, dict) else part:
            _make_patterns_portable(child)
