"""Reads a definition's form as a body for the admin API, and marks every mistake on its field."""

import re
from collections.abc import Callable
from typing import Any

from whicharm.model import payloads
from whicharm.model.names import look
from whicharm.plain.labels import reworded
from whicharm.plain.numbers import exact
from whicharm.problems import Problem
from whicharm.web.dashboard.definition_form import DefinitionForm, FormRow, is_whole
from whicharm.web.dashboard.fields import Field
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
        for name in form.rows:
            self._check_names(name)
        self._weights = self._check_variants() if "variants" in form.rows else []
        self._values = {key: value for key, value in self._values.items() if not self._fields[key].has_error}

    def check(self, try_out: Attempt) -> None:
        """Marks the API's objections. `try_out` raises only the first, so it is rerun without its cause."""
        while problem := self._objection(try_out):
            at_fault = self._fields_at(problem)
            # Leaving out a field with a mistake may itself cause a problem, which then names that field.
            left_out = {each.name for each in self._fields.values() if each.has_error}
            if not any(
                f"`{name}`" in problem.detail or f'`"{name}"' in problem.detail
                for name in left_out - {each.name for each in at_fault}
            ):
                self._mark(problem)
            causes = [each.id for each in at_fault if each.id in self._values] or self._causes(
                problem, try_out
            )
            if not causes:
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

    def _added(self, name: str) -> list[FormRow]:
        return [row for row in self._rows[name] if not row.stored]

    def _check_names(self, name: str) -> None:
        taken = {look(each.name): each.name for each in self._stored[name]}
        if name == "metrics":
            main = next(each for each in self._form.fields if each.name == "metric").inputs[0].text
            taken[main] = main
        for own in (row.field("name").inputs[0] for row in self._added(name)):
            if not own.error and not look(own.text):
                own.error = "Fill this in with something that can be seen."
            elif not own.error and (twin := taken.get(look(own.text))):
                alike = "this name" if twin == own.text else "a name that looks the same"
                own.error = f"Another {name[:-1]} has {alike}."
            taken[look(own.text)] = own.text

    def _check_variants(self) -> list[float]:
        """Marks mistakes among the variants. If shares were typed, returns all weights as percentages."""
        stored, added = self._stored["variants"], self._added("variants")
        typed = {row.stored.name: self._value(row, "weight") for row in self._rows["variants"] if row.stored}
        # Beside a share that stays at 90%, a bare 50 would be a weight, and get 36%.
        if self._form.has_shares and not all(typed.get(each.name) for each in stored if each.enabled):
            for row in self._rows["variants"]:
                if self._value(row, "weight") and not self._is_share(row):
                    row.field("weight").refuse("Add the % sign, since the other variants have shares.")
        weights = [typed.get(each.name) or each.weight for each in stored]
        weights += [self._value(row, "weight") or 1.0 for row in added]
        enabled = [each.enabled for each in stored] + [
            self._value(row, "enabled") is not False for row in added
        ]
        if not any(enabled):
            added[0].field("enabled").refuse("One variant at least must be enabled.")
        plain = [
            each
            for each, is_on in zip(weights, enabled, strict=True)
            if is_on and not isinstance(each, Share)
        ]
        for row in added:
            payload, weight = row.field("payload"), row.field("weight")
            if (
                stored
                and all(each.payload != payloads.NULL for each in stored)
                and payload.inputs[0].text in ("", "null")
            ):
                payload.refuse(
                    "Give one, as every other variant has. It cannot be added after the first visitor."
                )
            if not weight.is_changed and set(plain) - {1}:
                weight.refuse("Give one, such as 10%, since the others have weights of their own.")
        return self._as_percentages(weights, enabled, sum(plain))

    def _as_percentages(self, weights: list[float], enabled: list[bool], plain_sum: float) -> list[float]:
        """Each share stands as it is typed. The other variants divide the rest by their weights."""
        if not any(isinstance(each, Share) for each in weights):
            return []
        taken = sum(
            each for each, is_on in zip(weights, enabled, strict=True) if is_on and isinstance(each, Share)
        )
        if taken >= 1 - 1e-9 if plain_sum else not is_whole(taken):
            rule = "which leaves nothing for the other variants" if plain_sum else "not 100%"
            *_, last = (row for row in self._rows["variants"] if self._is_share(row))
            last.field("weight").refuse(f"The shares add up to {exact(round(100 * taken, 6))}%, {rule}.")
            return []
        scale = (1 - taken) / plain_sum if plain_sum else 0.01
        return [float(f"{100 * each * (1 if isinstance(each, Share) else scale):.6g}") for each in weights]

    def _value(self, row: FormRow, name: str) -> Any:
        field = row.field(name)
        return None if field.has_error else self._values.get(field.id)

    def _is_share(self, row: FormRow) -> bool:
        return isinstance(self._value(row, "weight"), Share)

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
