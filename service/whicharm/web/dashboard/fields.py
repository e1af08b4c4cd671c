"""Derives a form's fields from a msgspec Struct, so that forms keep up with the API's models."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct, inspect

from whicharm.plain.labels import LABELS, PARTS, Caption
from whicharm.policies import KINDS, Policy
from whicharm.web.dashboard.widgets import Widget, choice, widget_for


@dataclass
class Input:
    id: str  # also its name in the request
    part: str  # empty if it is its field's only input
    widget: Widget
    initial: str
    text: str
    error: str = ""


@dataclass
class Field:
    id: str
    name: str
    label: Caption
    inputs: list[Input]
    is_optional: bool
    is_required: bool
    is_fixed: bool = False

    @property
    def is_changed(self) -> bool:
        return not self.is_fixed and any(each.text != each.initial for each in self.inputs)

    @property
    def has_error(self) -> bool:
        return any(each.error for each in self.inputs)

    def refuse(self, words: str) -> None:
        """Marks a mistake, unless it has one already."""
        if not self.has_error:
            self.inputs[0].error = words

    def label_of(self, own: Input) -> str:
        if len(self.inputs) == 1:
            return self.label.text
        return f"{self.label.text}: {PARTS.get(own.part, own.part)}"

    def read(self) -> Any:
        """Parses the inputs into the field's value for the API. An invalid input gets its `error` set."""
        if self.is_optional and not any(each.text for each in self.inputs):
            return None
        values = {}
        for each in self.inputs:
            try:
                if not each.text and (self.is_required or each.part):
                    raise ValueError("Fill this in.")
                values[each.part] = each.widget.read(each.text)
            except ValueError as error:
                each.error = str(error)
        if values.keys() == {"0", "1"}:
            if values["0"] >= values["1"]:
                self.inputs[1].error = "It must be above the lowest."
            return list(values.values())
        return values.get("", values)


def fields_of(
    struct: type[Struct],
    current: Struct | None,
    sent: Mapping[str, str],
    prefix: str = "",
    without: Collection[str] = (),
    labels: Mapping[str, Caption] = LABELS,
) -> list[Field]:
    """Returns a form field for each field of `struct` not in `without`, with `prefix` before its HTML id.

    Its value comes from the posted form data `sent`, else from `current`, else from its default.
    """
    info, fields = inspect.type_info(struct), []
    assert isinstance(info, inspect.StructType)
    for each in info.fields:
        if each.name in without:
            continue
        default = None if each.default is msgspec.NODEFAULT else each.default
        value = getattr(current, each.name, default)
        kind, is_optional, meaning = _unwrapped(each.type)
        inputs = []
        for part, widget, own in _parts(each.name, kind, value):
            name = ".".join(filter(None, (prefix + each.name, part)))
            initial = next(iter(widget.options), "") if own is None else tidy(widget.show(own))
            inputs.append(Input(name, part, widget, initial, tidy(sent.get(name, initial))))
        label = labels.get(each.name) or Caption(each.name.replace("_", " ").capitalize(), meaning)
        fields.append(Field(prefix + each.name, each.name, label, inputs, is_optional, each.required))
    order = {name: place for place, name in enumerate(labels)}
    return sorted(fields, key=lambda field: order.get(field.name, len(order)))


def errors_in(fields: list[Field], place: str = "") -> list[tuple[str, str]]:
    """Returns (input's HTML id, message) per error. `place`, such as "Variant 2, ", starts each message."""
    return [
        (each.id, f"{place}{field.label_of(each)}: {each.error}")
        for field in fields
        for each in field.inputs
        if each.error
    ]


def _unwrapped(kind: inspect.Type) -> tuple[inspect.Type, bool, str]:
    """Unwraps an annotated or optional type into (plain type, whether None is allowed, description)."""
    if isinstance(kind, inspect.Metadata):
        return *_unwrapped(kind.type)[:2], (kind.extra_json_schema or {}).get("description", "")
    if isinstance(kind, inspect.UnionType):
        members = [_unwrapped(each)[0] for each in kind.types if not isinstance(each, inspect.NoneType)]
        # Prefer the Struct: a union's other members are shorthands for it.
        return max(members, key=lambda each: isinstance(each, inspect.StructType)), kind.includes_none, ""
    return kind, False, ""


def _parts(name: str, kind: inspect.Type, value: Any) -> list[tuple[str, Widget, Any]]:
    """Splits a field into its inputs, as (name of the part, widget, value). A range has two, for example."""
    if isinstance(kind, inspect.StructType) and kind.cls is Policy:
        # The form cannot set parameters, so it offers a policy that has some only if already in use.
        held = getattr(value, "name", value)
        offered = {key: key for key, own in KINDS.items() if not own.parameters or key == held}
        return [("", choice(offered), held)]
    if isinstance(kind, inspect.StructType):
        parts = []
        for each in kind.fields:
            widget = widget_for(each.encode_name, _unwrapped(each.type)[0])
            parts.append((each.encode_name, widget, getattr(value, each.name, None)))
        return parts
    if isinstance(kind, inspect.TupleType):
        return [(str(at), widget_for(name, item), value[at]) for at, item in enumerate(kind.item_types)]
    return [("", widget_for(name, kind, value), value)]


def tidy(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()
