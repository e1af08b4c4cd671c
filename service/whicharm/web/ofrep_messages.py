"""The bodies of OpenFeature's remote evaluation protocol (OFREP). Its names are in camel case."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from whicharm.model import payloads, validation
from whicharm.model.decisions import MAX_USER_ID, Decision, Eligible, Reason

ErrorCode = Literal["FLAG_NOT_FOUND", "PARSE_ERROR", "TARGETING_KEY_MISSING", "INVALID_CONTEXT", "GENERAL"]
FlagReason = Literal["SPLIT", "STATIC", "UNKNOWN"]

# Not DISABLED for a pause: a provider may take that to mean the caller's default instead of the control.
_FLAG_REASONS: dict[Reason, FlagReason] = {"policy": "SPLIT", "sticky": "SPLIT", "fallback": "UNKNOWN"}


class Context(Struct, frozen=True, rename="camel"):
    """Other attributes are ignored, and so is `segment` where the experiment has no segments."""

    targeting_key: Annotated[str, Meta(max_length=MAX_USER_ID, pattern=validation.TEXT)] | int | None = None
    segment: Any = None
    eligible: Eligible | None = None


class EvaluationRequest(Struct):
    context: Context | None = None


class FlagMetadata(Struct):
    """The protocol allows no null here."""

    decision_id: str
    reason: Reason | Literal["not_enrolled"]
    counted: bool
    probability: float | UnsetType = UNSET


class Evaluation(Struct):
    key: str
    value: Any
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
    flags = [evaluation(each) for each in decisions]
    for flag in flags:
        # With nothing drawn, those outside the traffic are not told apart from those yet to come.
        if flag.metadata.reason == "excluded":
            flag.metadata.reason = "not_enrolled"
    return BulkEvaluation(flags)
