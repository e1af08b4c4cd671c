"""What a form checks of its rows together, before the API does: names, payloads and shares of traffic."""

from collections.abc import Iterable, Sequence
from typing import Any

from whicharm.model import payloads
from whicharm.model.definition import Variant
from whicharm.model.names import look
from whicharm.plain.numbers import exact
from whicharm.web.dashboard.definition_form import FormRow, is_whole
from whicharm.web.dashboard.widgets import Share


def check_names(added: list[FormRow], others: Iterable[str], kind: str) -> None:
    """Marks each name that cannot be seen, or looks like an earlier one. `kind` is "variant" or "metric"."""
    taken = {look(name): name for name in others}
    for field in (row.field("name") for row in added):
        name = field.inputs[0].text
        if not look(name):
            field.refuse("Fill this in with something that can be seen.")
        elif twin := taken.get(look(name)):
            field.refuse(
                f"Another {kind} has {'this name' if twin == name else 'a name that looks the same'}."
            )
        taken[look(name)] = name


def check_payloads(added: list[FormRow], stored: Sequence[Variant]) -> None:
    if stored and all(variant.payload != payloads.NULL for variant in stored):
        for field in (row.field("payload") for row in added):
            if field.inputs[0].text in ("", "null"):
                field.refuse(
                    "Give one, as every other variant has. It cannot be added after the first visitor."
                )


class Split:
    """The variants' weights as the form would leave them: the stored variants' first, then the new ones'."""

    def __init__(self, rows: list[FormRow], stored: Sequence[Variant]) -> None:
        self._rows, self._stored = rows, stored
        self._added = [row for row in rows if not row.stored]
        self._edited = {row.stored.name: _typed(row, "weight") for row in rows if row.stored}
        self._weights = [self._edited.get(each.name) or each.weight for each in stored]
        self._weights += [_typed(row, "weight") or 1.0 for row in self._added]
        enabled = [each.enabled for each in stored] + [
            _typed(row, "enabled") is not False for row in self._added
        ]
        served = [weight for weight, is_on in zip(self._weights, enabled, strict=True) if is_on]
        self._shares = [weight for weight in served if isinstance(weight, Share)]
        self._plain = [weight for weight in served if not isinstance(weight, Share)]

    def check(self, stored_are_shares: bool) -> None:
        if not self._shares and not self._plain:
            self._added[0].field("enabled").refuse("One variant at least must be enabled.")
        # Beside a share that stays at 90%, a bare 50 would be a weight, and get 36%.
        keeps_shares = stored_are_shares and not all(
            self._edited.get(each.name) for each in self._stored if each.enabled
        )
        for row in self._rows:
            field, weight = row.field("weight"), _typed(row, "weight")
            if keeps_shares and weight and not isinstance(weight, Share):
                field.refuse("Add the % sign, since the other variants have shares.")
            if not row.stored and not field.is_changed and set(self._plain) - {1}:
                field.refuse("Give one, such as 10%, since the others have weights of their own.")
        if self._shares and not self._adds_up:
            *_, last = (row for row in self._rows if isinstance(_typed(row, "weight"), Share))
            rule = "which leaves nothing for the other variants" if self._plain else "not 100%"
            last.field("weight").refuse(
                f"The shares add up to {exact(round(100 * sum(self._shares), 6))}%, {rule}."
            )

    def percentages(self) -> list[float]:
        """Returns every weight as a percentage, if shares were typed. The others divide what those leave."""
        if not self._shares or not self._adds_up:
            return []
        scale = (1 - sum(self._shares)) / sum(self._plain) if self._plain else 0.01
        return [
            float(f"{100 * each * (1 if isinstance(each, Share) else scale):.6g}") for each in self._weights
        ]

    @property
    def _adds_up(self) -> bool:
        return sum(self._shares) < 1 - 1e-9 if self._plain else is_whole(sum(self._shares))


def _typed(row: FormRow, name: str) -> Any:
    """Returns the value that the user gave the field, or None if they gave none that can be used."""
    field = row.field(name)
    value = field.read() if field.is_changed else None
    return None if field.has_error else value
