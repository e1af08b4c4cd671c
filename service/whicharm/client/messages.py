"""The client's requests and replies. The service's own types are not reused, as they import NumPy."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypedDict

from msgspec import Struct

# The id of every default decision, so that it can be stored and rewarded like any other.
DEFAULT_ID = "default"
# The service stores only this many characters of a string in a context, and no condition's text is longer.
MAX_VALUE_CHARACTERS = 256


class Decision(Struct, frozen=True):
    decision_id: str
    experiment: str
    variant: str
    payload: Any
    probability: float | None
    reason: str  # Not a Literal, so that a newer service may add one.
    counted: bool
    rival: str | None = None  # in a duel, the variant to show second, if there is one
    rival_payload: Any = None
    still_served: tuple[str, ...] | None = None  # in a fallback, the variants that a user may keep

    @property
    def is_default(self) -> bool:
        """Whether the call failed, so that this decision holds the caller's own default variant."""
        return self.decision_id == DEFAULT_ID


class ExperimentOutcome(Struct, frozen=True):
    experiment: str
    status: str
    message: str | None = None
    error: dict[str, Any] | None = None  # the problem, if this experiment refused the reward


class Outcome(Struct, frozen=True):
    status: str  # Not a Literal, so that a newer service may add one.
    message: str | None = None
    results: tuple[ExperimentOutcome, ...] = ()  # if the reward named no experiment or decision


NOT_A_TRIAL = Outcome("ignored", "That decision was the caller's default, so it is no trial.")


# A base class, since Python 3.10 has no `Required`.
class _NamesExperiment(TypedDict):
    experiment: str


class ChooseRequest(_NamesExperiment, total=False):
    user_id: str | int | None
    anonymous_id: str | int | None
    defer: bool
    default: str | None
    default_payload: Any
    force: str | None
    segment: str | None
    eligible: list[str] | None
    context: Mapping[str, Any] | None


class RewardRequest(TypedDict, total=False):
    decision_id: str | None
    reward: float | None
    experiment: str | None
    user_id: str | int | None
    anonymous_id: str | int | None
    metric: str | None
    event_id: str | int | None
    occurred_at: datetime | None
    preferred: str | None
    tie: bool | None
