"""What callers send to /choose and /reward, and what they get back."""

from typing import Annotated, Generic, Literal, NamedTuple, TypeVar

from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from whicharm.model import validation
from whicharm.model.definition import MAX_VARIANTS, Amount, Label, Moment
from whicharm.problems import invalid

MAX_BATCH = 1000
MAX_USER_ID = 256
MAX_REWARDS = 1000  # of one decision

Request = TypeVar("Request")
Text = Annotated[str, Meta(min_length=1, max_length=MAX_USER_ID, pattern=validation.TEXT)]
Eligible = Annotated[list[Label], Meta(min_length=1, max_length=MAX_VARIANTS)]
Reason = Literal[
    "policy", "sticky", "forced", "paused", "winner", "unavailable", "excluded", "limited", "fallback"
]
Status = Literal["counted", "duplicate", "late", "ignored", "not_enrolled"]


def as_text(identifier: str | int | None, field: str) -> str | None:
    if not isinstance(identifier, int):
        return identifier
    if not -(10 ** (MAX_USER_ID - 1)) < identifier < 10**MAX_USER_ID:
        raise invalid(field, f"must be at most {MAX_USER_ID} characters long.")
    return str(identifier)


class ChooseRequest(Struct, forbid_unknown_fields=True, gc=False):
    experiment: Text
    user_id: Text | int | None = None
    force: Label | None = None
    segment: Label | None = None
    eligible: Eligible | None = None


class Choice(NamedTuple):
    """A request to choose, with what its route and key add."""

    request: ChooseRequest
    address: bytes | None = None  # of a caller with a public key
    # OpenFeature sends one context with every flag, so its segment may be meant for another experiment.
    shares_context: bool = False


class Decision(Struct, gc=False):
    decision_id: str
    experiment: str
    variant: str
    payload: Raw
    probability: float | None
    reason: Reason
    counted: bool


class RewardRequest(Struct, forbid_unknown_fields=True, gc=False):
    decision_id: Text | None = None
    experiment: Text | None = None
    user_id: Text | int | None = None
    reward: Amount | bool | UnsetType = UNSET
    event_id: Text | int | None = None
    occurred_at: Moment | None = None


class Batch(Struct, Generic[Request], forbid_unknown_fields=True):
    requests: Annotated[list[Request], Meta(max_length=MAX_BATCH)]


class Outcome(Struct, frozen=True, omit_defaults=True):
    status: Status
    message: str | None = None
