"""The form that creates or edits an experiment. It submits only the fields that the user changed."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from whicharm.model import payloads
from whicharm.model.amendments import NOTES
from whicharm.model.definition import MAX_METRICS, Definition, Draft, MetricDraft, Variant
from whicharm.problems import Problem
from whicharm.web.dashboard.fields import Field, errors_in, fields_of
from whicharm.web.dashboard.labels import reworded

# The experiment's page has buttons for these.
NOT_ASKED = ("state", "winner")
_LISTS: dict[str, type[Struct]] = {"variants": Variant, "metrics": MetricDraft}
# The most variants that the form lists, and the most that it adds at once.
MAX_ROWS = 50
# Placeholders for required fields that are wrong, so that the other fields can still be checked.
_STAND_INS = {"name": "unnamed.experiment", "variants": ["a", "b"]}

Body = dict[str, Any]


class FormRow(NamedTuple):
    """The group of fields for one variant or one further metric."""

    number: int  # from 0, counting the stored ones
    fields: list[Field]
    is_new: bool

    @property
    def is_blank(self) -> bool:
        return self.is_new and not any(field.is_changed for field in self.fields)

    def field(self, name: str) -> Field:
        return next(field for field in self.fields if field.name == name)


class DefinitionForm:
    """A form to edit the `current` definition, or to create one if None. `sent` is the posted form data.

    With `only_adds`, it asks for new variants and nothing else. Of an archived one it asks for the notes.
    """

    def __init__(self, current: Definition | None, sent: Mapping[str, str], only_adds: bool = False) -> None:
        self._current, self._sent, self.only_adds = current, sent, only_adds
        shown = _as_shown(current)
        self.fields = [] if only_adds else fields_of(Draft, shown, sent, without=(*NOT_ASKED, *_LISTS))
        self.rows = {name: self._rows(name) for name in (["variants"] if only_adds else _LISTS)}
        if current and current.state == "archived":
            self.fields, self.rows = [field for field in self.fields if field.name in NOTES], {}
        self._other_errors: dict[str, str] = {}  # keyed by "variants", "metrics" or "fields"
        for field in self.fields:
            field.is_fixed = bool(current) and field.name in ("name", "kind")

    def _rows(self, name: str) -> list[FormRow]:
        stored, rows = getattr(self._current, name, ()), []
        for number, item in enumerate(() if self.only_adds or len(stored) > MAX_ROWS else stored):
            rows.append(self._row(name, number, item))
            rows[-1].field("name").is_fixed = True
        least = 1 if self.only_adds else 0 if self._current or name == "metrics" else 2
        sent = sum(f"{name}.{len(stored) + more}.name" in self._sent for more in range(MAX_ROWS))
        most = MAX_METRICS if name == "metrics" else MAX_ROWS
        count = min(max(least, sent) + (self._sent.get("more") == name), most)
        for number in range(len(stored), len(stored) + count):
            rows.append(self._row(name, number, None))
        return rows

    def _row(self, name: str, number: int, item: Any) -> FormRow:
        shown = _as_shown(item)
        without = "follows_window", "retired"  # the experiment's page has a button for the second
        fields = fields_of(_LISTS[name], shown, self._sent, f"{name}.{number}.", without=without)
        return FormRow(number, fields, is_new=item is None)

    @property
    def errors(self) -> list[tuple[str, str]]:
        """Returns each mistake as a pair: the HTML id of the element at fault, and the message."""
        placed = (error for place, field in self._all_fields() for error in errors_in([field], place))
        return [*self._other_errors.items(), *placed]

    def _all_fields(self) -> Iterator[tuple[str, Field]]:
        yield from (("", field) for field in self.fields)
        for name, rows in self.rows.items():
            for row in rows:
                yield from ((f"{name[:-1].capitalize()} {row.number + 1}, ", field) for field in row.fields)

    def check(self, try_out: Callable[[Body], object]) -> Body:
        """Returns the form as a body for the admin API, and records every mistake on its field.

        `try_out` is a dry run that raises only the first Problem, so it is rerun without each refused field.
        """
        body = _read(self.fields)
        wrong = {field.name for field in self.fields if field.has_error}
        for name, rows in self.rows.items():
            filled = [row for row in rows if not row.is_blank]
            stored = getattr(self._current, name, ())
            items = [
                _read(row.fields) | ({} if row.is_new else {"name": stored[row.number].name})
                for row in filled
            ]
            if name == "variants":
                self._check_variants(filled)
            if name in self._other_errors or any(field.has_error for row in filled for field in row.fields):
                wrong.add(name)
            elif items:
                body[name] = items
        while True:
            rest = {key: value for key, value in body.items() if key not in wrong}
            try:
                try_out(rest if self._current else _STAND_INS | rest)
                return body
            except Problem as problem:
                if problem.status not in (409, 422):
                    raise
                key = re.split(r"[.\[]", problem.field or "")[0]
                # Skip a Problem that names a refused field: leaving that field out may have caused it.
                if not any(f"`{each}" in problem.detail for each in wrong):
                    self.refuse(problem)
                if key in wrong or key not in body:
                    return body
                if not _set_row_aside(body, problem.field or ""):
                    wrong.add(key)

    def _check_variants(self, rows: list[FormRow]) -> None:
        stored, added = getattr(self._current, "variants", ()), [row for row in rows if row.is_new]
        names = {variant.name for variant in stored}
        all_have_payloads = stored and all(variant.payload != payloads.NULL for variant in stored)
        for row in added:
            name = row.field("name").inputs[0]
            payload = row.field("payload").inputs[0]
            if name.text in names and not name.error:
                name.error = "Another variant has this name."
            names.add(name.text)
            if all_have_payloads and payload.text in ("", "null"):
                payload.error = (
                    "Give one, as every other variant has. It cannot be added after the first trial."
                )
        if len(stored) + len(added) < 2 or (self.only_adds and not added):
            words = "Name the new variant." if stored else "Name two variants at least."
            self._other_errors["variants"] = words

    def refuse(self, problem: Problem) -> None:
        """Records an API Problem as an error on the field that it names, reworded with the form's labels."""
        words = "That name is taken." if problem.code == "name_taken" else reworded(problem.detail)
        path = problem.field or ""
        if match := re.fullmatch(r"(variants|metrics)\[(\d+)\](.*)", path):
            stored = len(getattr(self._current, match[1], ()))
            added = [row.number for row in self.rows[match[1]] if row.is_new and not row.is_blank]
            numbers = [*range(stored), *added]
            path = f"{match[1]}.{numbers[int(match[2])]}{match[3] or '.name'}"
        for _, field in self._all_fields():
            if f"{path}.".startswith((f"{field.id}.", f"{field.id}[")):
                field.inputs[0].error = re.sub(f"^“{re.escape(field.label.text)}”", "It", words)
                return
        self._other_errors[path if path in self.rows else "fields"] = words


def _as_shown(stored: Any) -> Any:
    """Returns a stored definition, metric or variant, with None for each field that the form leaves empty."""
    if getattr(stored, "follows_window", False):
        stored = replace(stored, window_seconds=None)  # an empty window says so, in place of that field
    # A change to a lower first reward may have to state a worth of 0, and only a changed field is sent.
    if getattr(stored, "missing_reward", None) == 0 and (stored.direction, stored.aggregate) != (
        "lower",
        "first",
    ):
        stored = replace(stored, missing_reward=None)
    return stored


def _set_row_aside(body: Body, path: str) -> bool:
    """Deletes all but the name from the row at `path`, like `variants[2]`. Returns whether it changed."""
    match = re.match(r"(variants|metrics)\[(\d+)\]", path)
    rows = body[match[1]][int(match[2]) :] if match else []
    if not rows or len(rows[0]) == 1:
        return False
    for key in rows[0].keys() - {"name"}:
        del rows[0][key]
    return True


def _read(fields: list[Field]) -> Body:
    return {
        field.name: field.read()
        for field in fields
        if field.is_changed or (field.is_required and not field.is_fixed)
    }
