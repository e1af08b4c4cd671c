"""The calls that OpenFeature's providers make."""

from functools import partial

from whicharm.web.ofrep import BulkEvaluation, Evaluation, EvaluationFailure, EvaluationRequest
from whicharm.web.openapi.operation import JSON, Operation, Protocol, Reply, json

_evaluate = partial(
    Operation,
    body=EvaluationRequest,
    example={"context": {"targetingKey": "u42"}},
    problems=(503,),
    protocol=Protocol(("bearer", "apiKey"), {JSON: EvaluationFailure}, wrong_field=400),
)

OPENFEATURE = (
    _evaluate(
        "evaluateFlag",
        "POST /ofrep/v1/evaluate/flags/{key}",
        "Evaluate a flag",
        "A /choose in OpenFeature's remote protocol, OFREP. It needs `targetingKey`.",
        ("public", "client", "admin"),
        {200: json("The decision.", Evaluation), 404: json("No such experiment.", EvaluationFailure)},
    ),
    _evaluate(
        "evaluateFlags",
        "POST /ofrep/v1/evaluate/flags",
        "Evaluate all flags",
        "It enrols nobody.",
        ("client", "admin"),
        {
            200: json("The flags, with an `ETag`.", BulkEvaluation),
            304: Reply("Nothing has changed since the `ETag` sent as `If-None-Match`."),
        },
    ),
)
