"""OpenFeature's remote evaluation protocol (OFREP). A flag is an experiment.

Evaluating one flag works like /choose. Evaluating all flags starts no trial.
"""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType, ValidationError, convert, field

from whicharm.model import payloads, validation
from whicharm.model.experiment import Experiment
from whicharm.model.requests import ChooseRequest, Decision, Offer, Person, Reason, Text, Visit, as_text
from whicharm.model.validation import MAX_USER_ID, means
from whicharm.problems import Problem, unknown_experiment
from whicharm.web.messages import JSON_HEADERS, Reply, encode, headers_of

ErrorCode = Literal["FLAG_NOT_FOUND", "PARSE_ERROR", "TARGETING_KEY_MISSING", "INVALID_CONTEXT", "GENERAL"]
Lookup = Callable[[str], Experiment | None]
FlagReason = Literal["SPLIT", "STATIC", "UNKNOWN"]

# A pause is not reported as DISABLED: a provider might then serve the caller's default, not the control.
_FLAG_REASONS: dict[Reason, FlagReason] = {
    "policy": "SPLIT",
    "sticky": "SPLIT",
    "deferred": "SPLIT",
    "fallback": "UNKNOWN",
}
_ERROR_CODES: dict[str, ErrorCode] = {
    "unknown_experiment": "FLAG_NOT_FOUND",
    "invalid_json": "PARSE_ERROR",
    "too_deep": "PARSE_ERROR",
    "targeting_key_missing": "TARGETING_KEY_MISSING",
    "invalid_field": "INVALID_CONTEXT",
}
# msgspec has no union of untagged Structs.
_FLAG_SCHEMAS = [{"$ref": f"#/components/schemas/{name}"} for name in ("Evaluation", "EvaluationFailure")]
_NAME = re.compile(validation.NAME)


class Context(Struct, frozen=True, rename="camel"):
    """The user's attributes, all passed on as the `context`. Only `targetingKey` has a required type."""

    targeting_key: Annotated[
        Annotated[str, Meta(max_length=MAX_USER_ID, pattern=validation.TEXT)] | int | None, means("The user.")
    ] = None
    segment: Annotated[Any, means("The segment, if the experiment has segments.")] = None
    eligible: Annotated[Any, means("The variants allowed, if it is a list that names any.")] = None
    anonymous_id: Annotated[
        Any, means("The device, as in /choose. Beside a `targetingKey`, a public or scoped key's is ignored.")
    ] = field(default=None, name="anonymous_id")


class EvaluationRequest(Struct):
    context: Context | None = None


class FlagMetadata(Struct):
    """Details of the decision. A field with no value is left out, since OFREP allows no null here."""

    decision_id: Annotated[str, means("Send it to /reward.")]
    reason: Reason | Literal["not_enrolled"]
    counted: bool
    probability: float | UnsetType = UNSET
    rival: Annotated[str | UnsetType, means("In a duel, the variant to show second.")] = UNSET


class Evaluation(Struct):
    key: Annotated[str, means("The experiment's name.")]
    value: Annotated[Any, means("The variant's payload, or its name if it has none.")]
    variant: str
    reason: FlagReason
    metadata: FlagMetadata


class EvaluationFailure(Struct, rename="camel"):
    """Why a flag could not be evaluated. `key` is left out if a whole bulk evaluation fails."""

    error_code: ErrorCode
    error_details: str
    key: str | UnsetType = UNSET


class BulkEvaluation(Struct):
    flags: list[Annotated[Any, Meta(extra_json_schema={"anyOf": _FLAG_SCHEMAS})]]


def lookup(body: bytes, *, may_link: bool) -> Visit:
    """Converts an OFREP body into a visit that only asks what its person already has."""
    parsed = validation.parse(body)
    context = _context(parsed)
    person = Person.of(ChooseRequest("", _user_in(context), anonymous_id=_device_in(context, may_link)))
    return Visit(person, Offer(), forced=None, address=None, sent_context=parsed.get("context"))


def request(key: str, body: bytes, *, may_link: bool) -> ChooseRequest:
    """Converts an OFREP body into the /choose request for the experiment named `key`.

    An empty `key` means all flags, and gives a deferred request whose `experiment` is yet to be filled in.
    """
    parsed = validation.parse(body)
    context = _context(parsed)
    if key and not _NAME.match(key):
        raise unknown_experiment(key)
    user, device = _user_in(context), _device_in(context, may_link)
    if user is None and device is None:
        detail = "`context.targetingKey` is required: without a user, each evaluation would be a new trial."
        raise Problem(400, "targeting_key_missing", detail)
    segment = context.segment if isinstance(context.segment, str) else None
    listed = context.eligible if isinstance(context.eligible, list) else ()
    eligible = [item for item in listed if isinstance(item, str)] if key else None
    return ChooseRequest(
        key, user, None, segment, eligible, device, defer=not key, context=parsed.get("context")
    )


def _context(parsed: Any) -> Context:
    return validation.convert(parsed, EvaluationRequest).context or Context()


def _user_in(context: Context) -> str | None:
    return as_text(context.targeting_key, "context.targetingKey") or None


def _device_in(context: Context, may_link: bool) -> str | None:
    """Returns None if the value is no id, or may not be linked to the user. It is then a mere attribute."""
    if not may_link and _user_in(context) is not None:
        return None
    try:
        return as_text(convert(context.anonymous_id, Text | int | None), "context.anonymous_id")
    except (ValidationError, Problem):
        return None


def failure(problem: Problem, key: str) -> EvaluationFailure:
    return EvaluationFailure(_ERROR_CODES.get(problem.code, "GENERAL"), problem.detail, key or UNSET)


def refusal(problem: Problem, key: str) -> Reply:
    status = 400 if problem.status == 422 else problem.status
    return Reply(status, JSON_HEADERS + headers_of(problem), encode(failure(problem, key)))


def evaluation(decision: Decision, experiments: Lookup) -> Evaluation:
    probability = UNSET if decision.probability is None else decision.probability
    rival = decision.rival or UNSET
    metadata = FlagMetadata(decision.decision_id, decision.reason, decision.counted, probability, rival)
    reason = _FLAG_REASONS.get(decision.reason, "STATIC")
    return Evaluation(decision.experiment, _value(decision, experiments), decision.variant, reason, metadata)


def _value(decision: Decision, experiments: Lookup) -> str | Raw:
    if decision.payload == payloads.NULL:
        return decision.variant
    if payloads.is_integer(decision.payload):
        # An SDK that is asked for a float gives its default for an integer.
        experiment = experiments(decision.experiment)
        if experiment and experiment.has_fractional_payloads:
            return Raw(bytes(decision.payload) + b".0")
    return decision.payload


def bulk_evaluation(
    answers: list[Decision | EvaluationFailure], experiments: Lookup, were_drawn: bool
) -> list[Evaluation | EvaluationFailure]:
    flags = [evaluation(each, experiments) if isinstance(each, Decision) else each for each in answers]
    for flag in flags:
        # A look-up that draws nothing cannot tell excluded users from those not yet enrolled.
        if not were_drawn and isinstance(flag, Evaluation) and flag.metadata.reason == "excluded":
            experiment = experiments(flag.key)
            if not (experiment and experiment.definition.winner):  # once concluded, it enrols nobody
                flag.metadata.reason = "not_enrolled"
    return flags
