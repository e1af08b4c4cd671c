"""Reads a definition's form as a body for the admin API, and marks every mistake on its field."""

import re
from collections.abc import Callable
from typing import Any

from whicharm.plain.labels import reworded
from whicharm.problems import Problem
from whicharm.web.dashboard.definition_form import DefinitionForm, FormRow
from whicharm.web.dashboard.fields import Field
from whicharm.web.dashboard.row_checks import Split, check_names, check_payloads
from whicharm.web.dashboard.widgets import Share

Body = dict[str, Any]
Attempt = Callable[[Body], object]


class FormReading:
    """The values of the fields that the user changed, less those with a mistake."""

    def __init__(self, form: DefinitionForm) -> None:
        self._form = form
        self._stored = {name: getattr(form.current, name, ()) for name in form.rows}
        self._rows = {name: self._filled(name) for name in form.rows}
        fields = [
            *form.fields,
            *(field for rows in self._rows.values() for row in rows for field in row.fields),
        ]
        self._fields = {field.id: field for field in fields}
        asked = (field for field in fields if field.is_changed or (field.is_required and not field.is_fixed))
        self._values = {field.id: field.read() for field in asked}
        self._weights = self._check_rows()
        self._values = {key: value for key, value in self._values.items() if not self._fields[key].has_error}

    def check(self, try_out: Attempt) -> None:
        """Marks the API's objections. `try_out` raises only the first, so it is rerun without its cause."""
        while problem := self._objection(try_out):
            at_fault = self._fields_at(problem)
            # Leaving out a field with a mistake may itself cause a problem, which then names that field.
            left_out = {each.name for each in self._fields.values() if each.has_error}
            mentioned = set(re.findall(r'`"?(\w+)', problem.detail)) - {each.name for each in at_fault}
            if not left_out & mentioned:
                self._mark(problem)
            named = [each.id for each in at_fault if each.id in self._values]
            if not (causes := named or self._causes(problem, try_out)):
                return
            for key in causes:
                del self._values[key]
            if any(key.endswith(".weight") for key in causes):
                self._weights = []

    def save(self, change: Attempt) -> bool:
        """Makes the change, unless there is a mistake. Returns whether it did."""
        if not self._form.errors and (problem := self._objection(change)):
            self._mark(problem)
        return not self._form.errors

    def body(self, without: str = "") -> Body:
        """Returns the body, less the field of that id. A name with a mistake has a stand-in."""

        def values(fields: list[Field]) -> Body:
            return {
                each.name: self._values[each.id]
                for each in fields
                if each.id in self._values and each.id != without
            }

        body: Body = {} if self._form.current else {"name": "unnamed.experiment"}
        body |= values(self._form.fields)
        for name, rows in self._rows.items():
            edits = {row.stored.name: values(row.fields) for row in rows if row.stored}
            body[name] = [{"name": each.name} | edits.get(each.name, {}) for each in self._stored[name]]
            body[name] += [
                {"name": f"unnamed.{row.id}"} | values(row.fields) for row in rows if not row.stored
            ]
        for variant, weight in zip(body.get("variants", ()), self._weights, strict=False):
            variant["weight"] = weight
        for variant in body.get("variants", ()):
            if isinstance(variant.get("weight"), Share):  # its fellows have a mistake
                del variant["weight"]
        return body

    def _filled(self, name: str) -> list[FormRow]:
        """Returns the rows that are not blank, and as many blank ones as are needed to make enough."""
        rows = self._form.rows[name]
        least = 0 if name == "metrics" else 1 if self._form.only_adds else 2 - len(self._stored[name])
        lacking = least - sum(not row.is_blank and not row.stored for row in rows)
        unneeded = [row.id for row in rows if row.is_blank][max(lacking, 0) :]
        return [row for row in rows if row.id not in unneeded]

    def _check_rows(self) -> list[float]:
        """Marks the rows' mistakes. If shares were typed, returns every variant's weight as a percentage."""
        main = [field.inputs[0].text for field in self._form.fields if field.name == "metric"]
        added = {name: [row for row in rows if not row.stored] for name, rows in self._rows.items()}
        for name, stored in self._stored.items():
            others = [each.name for each in stored] + (main if name == "metrics" else [])
            check_names(added[name], others, name.removesuffix("s"))
        if "variants" not in self._rows:
            return []
        check_payloads(added["variants"], self._stored["variants"])
        split = Split(self._rows["variants"], self._stored["variants"])
        split.check(self._form.has_shares)
        return split.percentages()

    def _objection(self, attempt: Attempt, without: str = "") -> Problem | None:
        try:
            attempt(self.body(without))
        except Problem as problem:
            if problem.status not in (409, 422):
                raise
            return problem
        return None

    def _causes(self, problem: Problem, try_out: Attempt) -> list[str]:
        """Returns a field without which the problem goes away, where the one that it names was left alone."""
        row = self._row_at(problem)
        for field in row.fields if row else self._form.fields:
            if field.id in self._values:
                other = self._objection(try_out, without=field.id)
                if other is None or other.detail != problem.detail:
                    return [field.id]
        return []

    def _row_at(self, problem: Problem) -> FormRow | None:
        if match := re.match(r"(variants|metrics)\[(\d+)\]", problem.field or ""):
            rows, stored = self._rows.get(match[1], []), self._stored.get(match[1], ())
            shown = {row.stored.name: row for row in rows if row.stored}
            in_body = [*(shown.get(each.name) for each in stored), *(row for row in rows if not row.stored)]
            return in_body[int(match[2])]
        return None

    def _fields_at(self, problem: Problem) -> list[Field]:
        """Returns the field that the problem names, or else the rows' changed ones that it mentions."""
        first, *rest = re.findall(r"[a-z_]+", problem.field or "none")
        if row := self._row_at(problem):
            return [each for each in row.fields if each.name == (rest[0] if rest else "name")]
        if own := [each for each in self._form.fields if each.name == first]:
            return own
        rows = self._rows.get(first) or self._rows.get("variants", [])
        fields = (field for row in rows for field in row.fields if field.id in self._values)
        return [field for field in fields if f"`{field.name}`" in problem.detail]

    def _mark(self, problem: Problem) -> None:
        words = "That name is taken." if problem.code == "name_taken" else reworded(problem.detail)
        for field in (at_fault := self._fields_at(problem)):
            field.refuse(re.sub(f"^“{re.escape(field.label.text)}”", "It", words))
        if not at_fault:
            self._form.other_errors[problem.field if problem.field in self._rows else "fields"] = words
