"""Builds JSON Schemas from the msgspec Structs of requests and replies."""

import json
import types
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct

from whicharm.model.amendments import MetricPatches, VariantPatches
from whicharm.model.definition import Definition, Draft, MetricDefinition
from whicharm.model.requests import Batch, ChooseRequest, Decision, ExposeRequest, Outcome, RewardRequest
from whicharm.model.validation import means
from whicharm.reports.reader import ListedExperiment
from whicharm.web.messages import Failure

Schema = dict[str, Any]

REFERENCE = "#/components/schemas/{name}"


def _results(name: str, answer: type[Struct]) -> type[Struct]:
    # msgspec has no union of untagged Structs.
    either = {"anyOf": [{"$ref": REFERENCE.format(name=kind.__name__)} for kind in (answer, Failure)]}
    item: Any = Annotated[Any, Meta(extra_json_schema=either)]
    return msgspec.defstruct(name, [("results", list[item])])


# Subclasses, so that each schema has a plain name.
ChooseBatch = types.new_class("ChooseBatch", (Batch[ChooseRequest],))
RewardBatch = types.new_class("RewardBatch", (Batch[RewardRequest],))
ExposeBatch = types.new_class("ExposeBatch", (Batch[ExposeRequest],))
ChooseResults = _results("Decisions", Decision)
OutcomeResults = _results("Outcomes", Outcome)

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
    for part in _parts(schemas.values()):
        if "pattern" in part:
            part["pattern"] = portable(part["pattern"])
        # `maxItems` says the same of a tuple, and some generators take no boolean for a schema.
        if part.get("items") is False:
            del part["items"]
    # A reply has every field, also those that a request may leave out. Only admins get `overrides`.
    for kind in (Definition, ListedExperiment, MetricDefinition):
        schemas[kind.__name__]["required"] = [name for name in kind.__struct_fields__ if name != "overrides"]
    return schemas


def portable(pattern: str) -> str:
    """Strips a regex's final newline look-ahead, which only Python needs and some OpenAPI tools reject."""
    return pattern.removesuffix(r"(?!\n)")


def with_defaults_in_words(schema: Schema) -> Schema:
    """Returns an object's schema with each optional field's `default` moved into its description.

    Otherwise client code generators make the field required, or send the default as if it had been chosen.
    """
    fields = {name: dict(field) for name, field in schema["properties"].items()}
    for name, field in fields.items():
        default = field.pop("default", None)
        if default is not None and name not in schema["required"]:
            field["description"] = f"{field.get('description', '')} Default: `{json.dumps(default)}`.".strip()
    return schema | {"properties": fields}


def _parts(schemas: Iterable[Schema]) -> Iterator[Schema]:
    """Yields these schemas, and every schema nested in them."""
    for schema in schemas:
        yield schema
        nested = [schema.get("items"), schema.get("additionalProperties"), schema.get("propertyNames")]
        nested += schema.get("properties", {}).values()
        nested += schema.get("anyOf", ())
        nested += schema.get("prefixItems", ())
        yield from _parts(each for each in nested if isinstance(each, dict))
