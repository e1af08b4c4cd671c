"""OpenFeature's remote evaluation protocol (OFREP). A flag is an experiment, evaluated by a /choose."""

import re
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from whicharm.model import payloads, validation
from whicharm.model.requests import MAX_USER_ID, ChooseRequest, Decision, Eligible, Reason, as_text
from whicharm.model.validation import means
from whicharm.problems import Problem, unknown_experiment
from whicharm.web.messages import JSON_HEADERS, Reply, encode, headers_of

ErrorCode = Literal["FLAG_NOT_FOUND", "PARSE_ERROR", "TARGETING_KEY_MISSING", "INVALID_CONTEXT", "GENERAL"]
FlagReason = Literal["SPLIT", "STATIC", "UNKNOWN"]

# A pause is not reported as DISABLED: a provider might then serve the caller's default, not the control.
_FLAG_REASONS: dict[Reason, FlagReason] = {"policy": "SPLIT", "sticky": "SPLIT", "fallback": "UNKNOWN"}
_ERROR_CODES: dict[str, ErrorCode] = {
    "unknown_experiment": "FLAG_NOT_FOUND",
    "invalid_json": "PARSE_ERROR",
    "too_deep": "PARSE_ERROR",
    "targeting_key_missing": "TARGETING_KEY_MISSING",
    "invalid_field": "INVALID_CONTEXT",
}
_NAME = re.compile(validation.NAME)


class Context(Struct, frozen=True, rename="camel"):
    """Other attributes are ignored, and so is `segment` where the experiment has no segments."""

    targeting_key: Annotated[
        Annotated[str, Meta(max_length=MAX_USER_ID, pattern=validation.TEXT)] | int | None, means("The user.")
    ] = None
    segment: Any = None
    eligible: Eligible | None = None


class EvaluationRequest(Struct):
    context: Context | None = None


class FlagMetadata(Struct):
    """The protocol allows no null here."""

    decision_id: Annotated[str, means("Send it to /reward.")]
    reason: Reason | Literal["not_enrolled"]
    counted: bool
    probability: float | UnsetType = UNSET


class Evaluation(Struct):
    key: Annotated[str, means("The experiment's name.")]
    value: Annotated[Any, means("The variant's payload, or its name if it has none.")]
    variant: str
    reason: FlagReason
    metadata: FlagMetadata


class BulkEvaluation(Struct):
    flags: list[Evaluation]


class EvaluationFailure(Struct, rename="camel"):
    """The bulk route's has no `key`."""

    error_code: ErrorCode
    error_details: str
    key: str | UnsetType = UNSET


def context(body: bytes) -> Context:
    return validation.convert(validation.parse(body), EvaluationRequest).context or Context()


def user_id(context: Context) -> str | None:
    return as_text(context.targeting_key, "context.targetingKey") or None


def request(key: str, context: Context) -> ChooseRequest:
    if not _NAME.match(key):
        raise unknown_experiment(key)
    if (user := user_id(context)) is None:
        detail = "`context.targetingKey` is required: without a user, each evaluation would be a new trial."
        raise Problem(400, "targeting_key_missing", detail)
    segment = context.segment if isinstance(context.segment, str) else None
    return ChooseRequest(key, user, None, segment, context.eligible)


def refusal(problem: Problem, key: str) -> Reply:
    failure = EvaluationFailure(_ERROR_CODES.get(problem.code, "GENERAL"), problem.detail, key or UNSET)
    status = 400 if problem.status == 422 else problem.status
    return Reply(status, JSON_HEADERS + headers_of(problem), encode(failure))


def evaluation(decision: Decision) -> Evaluation:
    probability = UNSET if decision.probability is None else decision.probability
    return Evaluation(
        decision.experiment,
        decision.variant if decision.payload == payloads.NULL else decision.payload,
        decision.variant,
        _FLAG_REASONS.get(decision.reason, "STATIC"),
        FlagMetadata(decision.decision_id, decision.reason, decision.counted, probability),
    )


def bulk_evaluation(decisions: list[Decision]) -> BulkEvaluation:
    flags = [evaluation(decision) for decision in decisions]
    for flag in flags:
        # A bulk evaluation enrols nobody, so it cannot tell excluded users from those not yet enrolled.
        if flag.metadata.reason == "excluded":
            flag.metadata.reason = "not_enrolled"
    return BulkEvaluation(flags)
