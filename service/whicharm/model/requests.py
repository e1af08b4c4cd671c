"""The requests and answers of /choose, /reward, /expose and /identify, and the checks for /choose."""

import sys
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from whicharm.client.messages import MAX_VALUE_CHARACTERS
from whicharm.model import validation
from whicharm.model.definition import MAX_VARIANTS, Amount, Label, Moment
from whicharm.model.experiment import Experiment
from whicharm.model.names import plain_spelling
from whicharm.model.trial import Assignment, is_defined
from whicharm.model.validation import MAX_USER_ID, means
from whicharm.problems import Problem, ProblemBody, invalid, unknown_experiment

MAX_BATCH = 1000
MAX_REWARDS = 1000  # per decision and metric
# A decision id proves that its decision came first, so an `occurred_at` this much earlier is a slow clock.
CLOCK_ERROR_MS = 300_000
# What programs send by mistake where they have no user id. Everyone would share such a user's trial.
PLACEHOLDERS = frozenset(
    ("undefined", "null", "NULL", "None", "NaN", "[object Object]", "00000000-0000-0000-0000-000000000000")
)
# An account with more devices than this is a placeholder too, whatever it is called.
MAX_DEVICES = 100
# A reward that comes at most this long before its decision's exposure has probably overtaken that call.
JUST_BEFORE_MS = 60_000

Value = str | float | int | bool | None
Request = TypeVar("Request")
Text = validation.UserId
Eligible = Annotated[list[Label], Meta(min_length=1, max_length=MAX_VARIANTS)]
Reason = Literal[
    "policy",
    "sticky",
    "deferred",
    "forced",
    "paused",
    "winner",
    "unavailable",
    "excluded",
    "limited",
    "fallback",
]
Status = Literal["counted", "duplicate", "late", "ignored", "not_enrolled"]


def as_text(identifier: str | int | None, field: str) -> str | None:
    if not isinstance(identifier, int):
        return identifier
    if not -(10 ** (MAX_USER_ID - 1)) < identifier < 10**MAX_USER_ID:
        raise invalid(field, f"must be at most {MAX_USER_ID} characters long.")
    return str(identifier)


_AnonymousId = Annotated[
    Text | int | None,
    means("The device's id, from before signing in. It is linked to `user_id`, or stands in for it."),
]


class Person(Struct, frozen=True, gc=False):
    """Who a request is for. If only one id is usable, it goes in `user_id`, even if it is a device's."""

    user_id: str | None
    device_id: str | None = None

    @classmethod
    def of(cls, request: "ChooseRequest | RewardRequest | IdentifyRequest") -> "Person":
        user_id = as_text(request.user_id, "user_id")
        if request.anonymous_id is None:
            return cls(user_id)
        device_id = as_text(request.anonymous_id, "anonymous_id")
        if user_id is None or user_id == device_id or user_id in PLACEHOLDERS:
            return cls(device_id)
        return cls(user_id, None if device_id in PLACEHOLDERS else device_id)


class ChooseRequest(Struct, forbid_unknown_fields=True, gc=False):
    experiment: Annotated[Text, means("The experiment's name.")]
    user_id: Annotated[
        Text | int | None,
        means("A user gets one trial, and the same variant ever after. An integer stands for its digits."),
    ] = None
    force: Annotated[Label | None, means("A variant to preview. It adds no trial.")] = None
    segment: Annotated[Label | None, means("One of the experiment's `segments`; required if any.")] = None
    eligible: Annotated[Eligible | None, means("The variants allowed this time.")] = None
    anonymous_id: _AnonymousId = None
    defer: Annotated[bool, means("Draws a variant, but makes no trial until /expose.")] = False
    context: Annotated[
        dict[str, Any] | None,
        means("Text, numbers and booleans, for the experiment's `audience`, `attributes` and `features`."),
    ] = None


class Choice(Struct, frozen=True, gc=False):
    """A /choose request, with the address of a public caller, and whether it came through OpenFeature."""

    request: ChooseRequest
    address: bytes | None = None  # of a caller with a public key
    # OpenFeature sends one context with every flag, so its `segment` and `eligible` may mean something else.
    shares_context: bool = False


class Decision(Struct, gc=False):
    decision_id: Annotated[str, means("Send it to /reward.")]
    experiment: str
    variant: str
    payload: Annotated[Raw, means("The variant's payload.")]
    probability: Annotated[
        float | None, means("The chance that the draw gave this variant; null if nothing was drawn.")
    ]
    reason: Annotated[
        Reason, means("Rewards count after `policy`, `sticky` and `deferred`, and are ignored otherwise.")
    ]
    counted: Annotated[bool, means("Whether this call added a trial.")]
    rival: Annotated[
        str | UnsetType | None, means("In a duel, the variant to show second; null to show the first alone.")
    ] = UNSET
    rival_payload: Raw | UnsetType = UNSET
    still_served: Annotated[
        Raw | UnsetType,
        means("In a fallback for a user: if you know their variant and it is one of these, keep serving it."),
        Meta(extra_json_schema={"type": "array", "items": {"type": "string"}}),
    ] = UNSET


class RewardRequest(Struct, forbid_unknown_fields=True, gc=False):
    decision_id: Annotated[
        Text | None, means("As /choose gave it. Send this, or `experiment` and `user_id`.")
    ] = None
    experiment: Annotated[
        Text | None, means("Goes with `user_id`. Leave it out to credit `metric` in all the user's trials.")
    ] = None
    user_id: Annotated[
        Text | int | None, means("The reward goes to this user's trial. An integer stands for its digits.")
    ] = None
    anonymous_id: _AnonymousId = None
    metric: Annotated[Text | None, means("The metric to credit: the main one unless given.")] = None
    reward: Annotated[
        Amount | bool | UnsetType, means("Within `reward_range`. Defaults to 1 if that is [0, 1].")
    ] = UNSET
    event_id: Annotated[
        Text | int | None,
        means("Tells a decision's rewards apart: required for a `sum`, and for several events of a `mean`."),
    ] = None
    preferred: Annotated[Label | None, means("In a duel, the better of its two variants.")] = None
    tie: Annotated[bool, means("In a duel, that neither was better.")] = False
    occurred_at: Annotated[
        Moment | None,
        means("A reward from before its decision is ignored. Needed to count within `delivery_seconds`."),
    ] = None


class ExposeRequest(Struct, forbid_unknown_fields=True, gc=False):
    decision_id: Annotated[Text, means("Of a deferred decision that has now been seen.")]


class IdentifyRequest(Struct, forbid_unknown_fields=True, gc=False):
    user_id: Annotated[Text | int, means("The account's id. An integer stands for its digits.")]
    anonymous_id: Annotated[Text | int, means("The device's id, from before signing in.")]


class Identified(Struct, frozen=True, omit_defaults=True):
    status: Literal["linked", "ignored"]
    message: Annotated[str | None, means("Why it was ignored.")] = None


class Batch(Struct, Generic[Request], forbid_unknown_fields=True):
    requests: Annotated[list[Request], Meta(max_length=MAX_BATCH)]


class ExperimentOutcome(Struct, frozen=True, omit_defaults=True):
    experiment: str
    status: Annotated[Status, means("`ignored` if this experiment refused the reward.")]
    message: Annotated[str | None, means("Why it did not count.")] = None
    error: Annotated[ProblemBody | None, means("The refusal, if it was one.")] = None


class Outcome(Struct, frozen=True, omit_defaults=True):
    status: Status
    message: Annotated[str | None, means("Why it did not count.")] = None
    results: Annotated[
        list[ExperimentOutcome] | None,
        means("If no experiment or decision was named: one for each that has the metric and the user."),
    ] = None


class Offer(NamedTuple):
    """A request's segment and eligible variants. Requests with the same offer share an allocation."""

    segment: int = 0  # the number of its stratum
    eligible: tuple[int, ...] | None = None  # variant ids, or None for all the enabled variants

    def allows(self, experiment: Experiment, earlier: Assignment) -> bool:
        """Returns whether an earlier decision's variant, and its rival if it has one, may be served now."""
        # A variant can have been added since the definition was read.
        if not is_defined(experiment, earlier.stratum, earlier.variant):
            return False
        rival = experiment.rival(earlier.variant, earlier.stratum)
        second = earlier.variant if rival is None else rival
        offered = experiment.enabled if self.eligible is None else self.eligible
        return earlier.variant in offered and second in offered

    def or_first(self, variant: int) -> int:
        """Returns the variant if it is eligible, and otherwise the first one that is."""
        return variant if self.eligible is None or variant in self.eligible else self.eligible[0]


class Visit(Struct, frozen=True, gc=False):
    """A /choose request that has been checked against its experiment."""

    person: Person
    offer: Offer
    forced: int | None  # a variant's id
    address: bytes | None  # of a caller with a public key
    defers: bool = False
    context: tuple[Value, ...] = ()  # in the order of the experiment's features
    stored_context: dict[str, Value] | None = None  # None unless the experiment declares names to store
    sent_context: dict[str, Any] | None = None  # all of it, for the audience; never stored
    linked_override: int | None = None  # the variant that `overrides` gives an id linked to the person


_PLAIN = Offer()


def visit(experiment: Experiment, choice: Choice) -> Visit:
    """Checks a request against its experiment, and resolves the names in it to ids and numbers."""
    request, address = choice.request, choice.address
    if address is not None and not experiment.definition.public:
        raise unknown_experiment(experiment.name)
    person, segment, eligible = Person.of(request), request.segment, request.eligible
    if request.force is not None:
        return Visit(person, _PLAIN, _forced(experiment, request.force), address)
    if person.user_id is None and experiment.definition.layer and experiment.definition.state == "running":
        raise invalid("user_id", "or `anonymous_id` is required, since this experiment is in a `layer`.")
    if choice.shares_context:
        segment = segment if experiment.segments and experiment.definition.state == "running" else None
        eligible = [name for name in eligible or () if experiment.id_of(name) is not None] or None
        if eligible and address is not None:
            raise not_for_public_keys("eligible")
    features, attributes = experiment.definition.features, experiment.attributes
    if segment is None and eligible is None and not (experiment.segments or attributes):
        return Visit(person, _PLAIN, None, address, request.defer, sent_context=request.context)
    if features and request.defer and person.user_id is None:
        raise invalid("user_id", "is required to `defer` with `features`, since an id never holds context.")
    offer = Offer(_segment(experiment, segment), _eligible(experiment, eligible))
    if not attributes:
        return Visit(person, offer, None, address, request.defer, sent_context=request.context)
    given = request.context or {}
    stored: dict[str, Value] = {
        name: value for name in attributes if (value := _value(given, name)) is not None
    }
    context = tuple(map(stored.get, features))
    if len(stored) < min(len(attributes), len(given)):
        # A misspelled name is stored without its value, for a health check to report.
        stored |= dict.fromkeys(_misnamed(given, attributes))
    return Visit(person, offer, None, address, request.defer, context, stored, given)


def _misnamed(context: dict[str, Any], features: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the context's keys that differ from a missing feature's name only in case or separators."""
    others = {plain_spelling(name): name for name in context if name not in features}
    lacking = (plain_spelling(feature) for feature in features if feature not in context)
    return tuple(others[each][:MAX_VALUE_CHARACTERS] for each in lacking if each in others)


def not_for_public_keys(field: str) -> Problem:
    return Problem(403, "forbidden", f"A public key may not send `{field}` here. Remove it.", field)


def _value(context: dict[str, Any], feature: str) -> Value:
    """Returns a feature's value, truncating long text. None if it is absent or unusable, such as a list."""
    value = context.get(feature)
    if isinstance(value, str):
        value = value[:MAX_VALUE_CHARACTERS]
        return None if "\0" in value else value
    if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
        return float(value) if abs(value) > 2**53 else value
    return None


def _variant(experiment: Experiment, name: str, field: str) -> int:
    if (variant := experiment.id_of(name)) is None:
        raise invalid(field, f"must name a variant of this experiment; {name!r} is none.")
    return variant


def _forced(experiment: Experiment, name: str) -> int:
    if (variant := _variant(experiment, name, "force")) not in experiment.variants:
        raise invalid("force", f"names {name!r}, which is retired, and is never served.")
    return variant


def _segment(experiment: Experiment, name: str | None) -> int:
    if name is None and experiment.segments and experiment.definition.state == "running":
        raise invalid("segment", "is required, since this experiment has `segments`.")
    if name is not None and name not in experiment.segments:
        raise invalid("segment", f"must be one of this experiment's `segments`; {name!r} is not.")
    return 0 if name is None else experiment.segments[name]


def _eligible(experiment: Experiment, names: list[str] | None) -> tuple[int, ...] | None:
    if names is None:
        return None
    named = {_variant(experiment, name, "eligible") for name in names}
    if eligible := tuple(sorted(named & experiment.enabled)):
        return eligible
    raise invalid("eligible", "names only disabled or retired variants, so none can be served.")
