"""The form that creates or edits an experiment: its fields and rows, and what the user has typed in them."""

import math
from collections.abc import Iterator, Mapping
from hashlib import blake2s
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from whicharm.model.amendments import NOTES
from whicharm.model.definition import MAX_METRICS, Draft, MetricDraft, Variant
from whicharm.model.experiment import Experiment
from whicharm.web.dashboard.fields import Field, errors_in, fields_of, tidy

# The experiment's page has buttons for these.
NOT_ASKED = ("state", "winner")
LISTS: dict[str, type[Struct]] = {"variants": Variant, "metrics": MetricDraft}
# The most variants that the form lists, and the most that it adds at once.
MAX_ROWS = 50

# The fields that are asked for at once. Each other is in a fold, by default the last.
_OPEN = ("name", "description", "metric", "direction", "reward_range", "window_seconds")
_FOLDS = {
    "Traffic": ("policy", "goal", "min_share", "features", "segments", "half_life_seconds", "kind"),
    "Who takes part": ("audience", "traffic", "control", "overrides", "layer", "attributes"),
    "Rewards": ("aggregate", "delivery_seconds", "clip_rewards", "missing_reward", "public"),
    "How it ends": ("planned_trials", "tolerated_loss", "ends_at", "auto_conclude", "archive_after_seconds"),
}
_LAST_FOLD = "Tags and more"
_OPEN_IN_A_ROW = ("name", "label", "direction", "guardrail")


class FormRow(NamedTuple):
    """The group of fields for one variant or one further metric."""

    id: str
    place: str  # such as "Variant 2"
    fields: list[Field]
    stored: Any  # None if it is new

    @property
    def is_blank(self) -> bool:
        return self.stored is None and not any(field.is_changed for field in self.fields)

    def field(self, name: str) -> Field:
        return next(field for field in self.fields if field.name == name)


class DefinitionForm:
    """A form to edit `experiment`, or to create one if that is None. `sent` is the posted form data.

    With `only_adds`, it asks for new variants and nothing else. Of an archived one it asks for the notes.
    An input that the user left alone shows its present value, even if that has changed since it was sent.
    """

    def __init__(
        self, experiment: Experiment | None, sent: Mapping[str, str], only_adds: bool = False
    ) -> None:
        self.experiment, self.only_adds = experiment, only_adds
        self.current = current = experiment.definition if experiment else None
        weights = (each.weight for each in getattr(current, "variants", ()) if each.enabled)
        self.has_shares = is_whole(sum(weights) / 100)  # the stored weights are percentages
        shown = set(sent.get("shown", "").split())
        self._typed = {name: text for name, text in sent.items() if _digest(name, tidy(text)) not in shown}
        without = *NOT_ASKED, *LISTS
        self.fields = [] if only_adds else fields_of(Draft, _as_shown(current), self._typed, without=without)
        self.rows = {name: self._rows(name) for name in (["variants"] if only_adds else LISTS)}
        if current and current.state == "archived":
            self.fields, self.rows = [field for field in self.fields if field.name in NOTES], {}
        self.other_errors: dict[str, str] = {}  # keyed by "variants", "metrics" or "fields"
        for field in self.fields:
            field.is_fixed = bool(current) and field.name in ("name", "kind")

    @property
    def shown(self) -> str:
        """Digests of the stored values, which the page sends back to tell what the user has changed."""
        stored_rows = (row for rows in self.rows.values() for row in rows if row.stored)
        fields = [*self.fields, *(field for row in stored_rows for field in row.fields)]
        return " ".join(_digest(each.id, each.initial) for field in fields for each in field.inputs)

    @property
    def errors(self) -> list[tuple[str, str]]:
        """Returns each mistake as a pair: the HTML id of the element at fault, and the message."""
        placed = (errors_in(row.fields, f"{row.place}, ") for rows in self.rows.values() for row in rows)
        return [
            *self.other_errors.items(),
            *errors_in(self.fields),
            *(each for own in placed for each in own),
        ]

    def folds(self) -> Iterator[tuple[str, list[Field]]]:
        """Yields the title and fields of each fold, after "" and the fields that are in none."""
        titles = dict.fromkeys(_OPEN, "") | {name: title for title, names in _FOLDS.items() for name in names}
        for title in ("", *_FOLDS, _LAST_FOLD):
            yield title, [field for field in self.fields if titles.get(field.name, _LAST_FOLD) == title]

    def is_open(self, field: Field) -> bool:
        """Returns whether a row asks for the field at once, and not in its fold."""
        if field.name == "weight" and self.current:
            return not self.current.policy.kind.learns
        if field.name == "weight":
            return any(row.field("weight").is_changed for row in self.rows["variants"])
        return field.name in _OPEN_IN_A_ROW or (field.name == "payload" and self.only_adds)

    def _rows(self, name: str) -> list[FormRow]:
        stored, rows = getattr(self.current, name, ()), []
        if self.experiment and not self.only_adds and len(stored) <= MAX_ROWS:
            # By id, which stays the same if another user retires a variant meanwhile.
            ids = self.experiment.roster.ids if name == "variants" else range(len(stored))
            rows = [self._row(name, f"{name}.{ids[at]}", at, item) for at, item in enumerate(stored)]
        least = 1 if self.only_adds else 0 if self.current or name == "metrics" else 2
        sent = sum(f"new_{name}.{number}.name" in self._typed for number in range(MAX_ROWS))
        most = MAX_METRICS if name == "metrics" else MAX_ROWS
        count = min(max(least, sent) + (self._typed.get("more") == name), most)
        return rows + [self._row(name, f"new_{name}.{at}", len(stored) + at, None) for at in range(count)]

    def _row(self, name: str, row_id: str, number: int, stored: Any) -> FormRow:
        # The experiment's page has buttons for a stored variant, which first say what would follow.
        without = ("follows_window", "retired", *(["enabled"] if stored else []))
        fields = fields_of(LISTS[name], _as_shown(stored), self._typed, f"{row_id}.", without=without)
        row = FormRow(row_id, f"{name[:-1].capitalize()} {number + 1}", fields, stored)
        row.field("name").is_fixed = bool(stored)
        if name == "variants":
            weight = row.field("weight").inputs[0]
            weight.initial = weight.initial + "%" * (self.has_shares and stored.enabled) if stored else ""
            weight.text = tidy(self._typed.get(weight.id, weight.initial))
        return row


def is_whole(share: float) -> bool:
    """Returns whether shares add up to all the traffic. Thirds are written as 33% or 33.3%."""
    return math.isclose(share, 1, abs_tol=0.0101)


def _digest(input_id: str, text: str) -> str:
    return blake2s(f"{input_id}={text}".encode(), digest_size=6).hexdigest()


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
