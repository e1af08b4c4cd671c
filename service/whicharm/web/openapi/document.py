"""The OpenAPI document: every call of the API, in groups by tag."""

from functools import cache, partial
from importlib.metadata import metadata

from whicharm.admin.changes import Applied
from whicharm.history.changes import Log
from whicharm.model.definition import Definition, Draft
from whicharm.model.named_keys import KeyDraft, NewKey
from whicharm.model.requests import (
    ChooseRequest,
    Decision,
    ExposeRequest,
    Identified,
    IdentifyRequest,
    Outcome,
    RewardRequest,
)
from whicharm.reports.export import Row
from whicharm.reports.gain import Summary
from whicharm.reports.reader import ChangesQuery, Listing, LogQuery, Search
from whicharm.reports.regret import Regret
from whicharm.reports.report import Report
from whicharm.reports.retired import RetiredPage, RetiredQuery
from whicharm.web.api.admin import MEDIA_TYPES, ApplyQuery, Changes, Erased, Erasure, ExportQuery, KeyList
from whicharm.web.api.ofrep import BulkEvaluation, Evaluation, EvaluationFailure, EvaluationRequest
from whicharm.web.first_calls import FIRST_CALLS
from whicharm.web.messages import Healthy
from whicharm.web.openapi import schemas
from whicharm.web.openapi.operation import JSON, SECURITY_SCHEMES, CallFamily, Operation, ReplySpec, json
from whicharm.web.openapi.schemas import Schema

_VISITOR = {"experiment": "checkout", "user_id": "u42"}
_DEFERRED = {"decision_id": "DECISION_ID"}
_EXPORTS: dict[str, type] = {MEDIA_TYPES["csv"]: str, MEDIA_TYPES["jsonl"]: Row}
_IN_ORDER = "A result for each request, in order. One that fails is an `error`, and the rest go through."

_decide = partial(Operation, roles=("public", "client", "admin"))
_write = partial(Operation, roles=("admin",))
_read = partial(Operation, roles=("viewer", "admin"))
_open = partial(Operation, roles=())

_DECISIONS = (
    _decide(
        "choose",
        "POST /choose",
        "Choose a variant",
        "Without `user_id`, every call is a new trial. Never share a reply among visitors through a cache.",
        replies={200: json("The decision.", Decision)},
        problems=(404, 503),
        body=ChooseRequest,
        example=_VISITOR,
    ),
    _decide(
        "reward",
        "POST /reward",
        "Report a reward",
        "Name the decision, or the user and an experiment or a metric. It is safe to send again.",
        replies={200: json("What became of it.", Outcome)},
        problems=(404, 503),
        body=RewardRequest,
        example=_VISITOR | {"reward": 1},
    ),
    _decide(
        "chooseBatch",
        "POST /choose/batch",
        "Choose many",
        "For any mix of experiments. Each is drawn from one allocation, so keep batches small at first.",
        replies={200: json(_IN_ORDER, schemas.ChooseResults)},
        body=schemas.ChooseBatch,
        example={"requests": [_VISITOR, {"experiment": "checkout"}]},
    ),
    _decide(
        "rewardBatch",
        "POST /reward/batch",
        "Report many rewards",
        "For any mix of experiments.",
        replies={200: json(_IN_ORDER, schemas.OutcomeResults)},
        body=schemas.RewardBatch,
        example={"requests": [_VISITOR]},
    ),
    _decide(
        "expose",
        "POST /expose",
        "Expose a deferred decision",
        "Makes it a trial, once, with the probability, time and window of its draw.",
        replies={200: json("What became of it.", Outcome)},
        problems=(404, 503),
        body=ExposeRequest,
        example=_DEFERRED,
    ),
    _decide(
        "exposeBatch",
        "POST /expose/batch",
        "Expose many",
        "For any mix of experiments.",
        replies={200: json(_IN_ORDER, schemas.OutcomeResults)},
        body=schemas.ExposeBatch,
        example={"requests": [_DEFERRED]},
    ),
    _decide(
        "identify",
        "POST /identify",
        "Link a device to an account",
        "The two are then one person in every experiment, later ones too. It is safe to repeat.",
        roles=("client", "admin"),
        replies={200: json("Linked.", Identified)},
        body=IdentifyRequest,
        example={"user_id": "u42", "anonymous_id": "device-7"},
        takes_scoped_keys=False,
    ),
)

_EXPERIMENTS = (
    _write(
        "createExperiment",
        "POST /admin/experiments",
        "Create an experiment",
        "Safe to repeat at every deploy. A decision never creates an experiment.",
        replies={
            201: json("Created.", Definition),
            200: json("It exists, and this is its original or current definition.", Definition),
        },
        problems=(409, 503),
        body=Draft,
        example=FIRST_CALLS[0].body,  # so that whoever has made that call can repeat it
    ),
    _read(
        "listExperiments",
        "GET /admin/experiments",
        "List experiments",
        "Follow `next` until it is null; a page is cut short past 16 MiB. An item can be sent back as it is."
        " Its `recommendation` follows a change at once, but can lag new results by a minute.",
        replies={200: json("A page of experiments.", Listing)},
        query=Search,
    ),
    _read(
        "showExperiment",
        "GET /admin/experiments/{name}",
        "Show an experiment",
        "With defaults filled in.",
        replies={200: json("The definition, with its `ETag`.", Definition)},
    ),
    _write(
        "updateExperiment",
        "PATCH /admin/experiments/{name}",
        "Change an experiment",
        "Changes the fields sent, and keeps counts and users. A change to what past trials mean is refused.",
        replies={200: json("The definition now in force, with its `ETag`.", Definition)},
        problems=(409, 412, 503),
        body=schemas.Patch,
        example={"variants": [{"name": "bold", "payload": {"colour": "red"}}]},
    ),
    _write(
        "applyExperiment",
        "POST /admin/apply",
        "Apply a definition",
        "Creates it, or changes the fields sent but never `state`. A variant that is left out is disabled.",
        replies={200: json("The definition before and after.", Applied)},
        problems=(409, 412, 503),
        body=Draft,
        query=ApplyQuery,
        example={"name": "checkout", "variants": ["old", "new"], "traffic": 0.5},
    ),
    _write(
        "deleteExperiment",
        "DELETE /admin/experiments/{name}",
        "Delete an experiment",
        "Its history goes too, apart from the log of changes. One with trials must be archived first."
        " After 20 seconds it answers, and finishes in the background.",
        replies={204: ReplySpec("Deleted.")},
        problems=(409, 412, 503),
        path_examples={"name": "old-banner"},
    ),
    _read(
        "listChanges",
        "GET /admin/experiments/{name}/changes",
        "List its changes",
        "When, what and by whom, the first one first. Follow `next` until it is null.",
        replies={200: json("A page of changes.", Changes)},
        query=ChangesQuery,
    ),
)

_RESULTS = (
    _read(
        "showReport",
        "GET /admin/experiments/{name}/report",
        "Read the report",
        "Holds all that was acknowledged over 2 seconds ago. An undefined figure is null.",
        replies={200: json("The recommendation, rates, metrics, the verdict and health checks.", Report)},
    ),
    _read(
        "listRetired",
        "GET /admin/experiments/{name}/retired",
        "List its retired variants",
        "They have left the definition and the report's `variants`, but their trials still take rewards.",
        replies={200: json("A page of them, with their counts.", RetiredPage)},
        query=RetiredQuery,
    ),
    _read(
        "showRegret",
        "GET /admin/experiments/{name}/regret",
        "Read the regret",
        "The reward lost by not always serving the best variant.",
        replies={200: json("The regret, drawn from the posterior.", Regret)},
    ),
    _read(
        "exportHistory",
        "GET /admin/experiments/{name}/history",
        "Export the history",
        "Streamed, a row for each trial. Once some are pruned, `Whicharm-Trials-Since` says from when.",
        replies={200: ReplySpec("A line for each row.", _EXPORTS)},
        query=ExportQuery,
    ),
    _read(
        "showSummary",
        "GET /admin/summary",
        "Total all experiments",
        "Simulated experiments are totalled apart. `gain` sums those with rewards in [0, 1], or in the only"
        " range in use; `gain_by_range` has a sum for each range.",
        replies={200: json("Trials, rewards and gain.", Summary)},
    ),
)

_USERS = (
    _read(
        "showUser",
        "GET /admin/experiments/{name}/users/{user_id}",
        "Look up a user",
        "It enrols nobody.",
        replies={200: json("The user's decision.", Decision)},
    ),
    _write(
        "eraseUser",
        "POST /admin/erasures",
        "Erase a user",
        "Unlinks the user, and any id linked to theirs, from every experiment, for good. No count changes.",
        replies={200: json("Erased, or never known.", Erased)},
        body=Erasure,
        example={"user_id": "u7"},
        takes_scoped_keys=False,
    ),
)

_TEAMS = (
    _write(
        "createKey",
        "POST /admin/keys",
        "Create a named key",
        "It works at once, on every node. Only a hash of it is stored.",
        replies={201: json("The key, which is never shown again.", NewKey)},
        problems=(409, 503),
        body=KeyDraft,
        example={"name": "ana", "role": "admin", "experiments": ["growth-*"]},
        takes_scoped_keys=False,
    ),
    _write(
        "listKeys",
        "GET /admin/keys",
        "List the named keys",
        "Those from the environment or the data folder are not listed.",
        replies={200: json("Each one, with its last use.", KeyList)},
        takes_scoped_keys=False,
    ),
    _write(
        "revokeKey",
        "DELETE /admin/keys/{key_name}",
        "Revoke a key",
        "Within 2 seconds it fails on every node, and in the dashboard.",
        replies={204: ReplySpec("Revoked.")},
        problems=(404, 503),
        takes_scoped_keys=False,
    ),
    _read(
        "readLog",
        "GET /admin/changes",
        "Read the log of changes",
        "Of all experiments, deleted ones too, and of keys and erasures, the latest first. No user ids.",
        replies={200: json("A page of changes.", Log)},
        query=LogQuery,
    ),
)

_STATUS = (
    _open(
        "checkAlive",
        "GET /healthz",
        "Is it alive?",
        "Route traffic by this: a node that cannot count still gives fallbacks. HEAD and OPTIONS work too.",
        replies={200: json("The process is alive.", Healthy)},
        problems=(),
    ),
    _open(
        "checkReady",
        "GET /readyz",
        "Can it count?",
        "Fails while Redis is away or being loaded. HEAD and OPTIONS work too.",
        replies={200: json("Decisions are counted.", Healthy)},
    ),
    _read(
        "showMetrics",
        "GET /metrics",
        "Read the metrics",
        "For Prometheus.",
        replies={200: ReplySpec("The text exposition format.", {"text/plain": str})},
        takes_scoped_keys=False,
    ),
)

_evaluate = partial(
    Operation,
    body=EvaluationRequest,
    example={"context": {"targetingKey": "u42"}},
    family=CallFamily(("bearer", "apiKey"), {JSON: EvaluationFailure}, wrong_field=400),
)

_OPENFEATURE = (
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
        "It makes no trial. A public key gets deferred decisions, of the experiments marked `public`.",
        ("public", "client", "admin"),
        {
            200: json("The flags, with an `ETag`.", BulkEvaluation),
            304: ReplySpec("Nothing has changed since the `ETag` sent as `If-None-Match`."),
        },
    ),
)

_BY_TAG = {
    "Experiments": _EXPERIMENTS,  # first, since it creates the experiment that later examples use
    "Decisions": _DECISIONS,
    "Results": _RESULTS,
    "Users": _USERS,
    "Teams": _TEAMS,
    "OpenFeature": _OPENFEATURE,
    "Status": _STATUS,
}
_DESCRIPTION = (
    "A body is read as JSON whatever its `Content-Type`, and a refused request changes nothing."
    " Rules that span fields, or that depend on the experiment, are checked beyond these schemas."
    " A key with a scope reaches only the experiments whose names match it, in lists and sums too."
)


@cache
def document() -> Schema:
    tagged = [(tag, operation) for tag, operations in _BY_TAG.items() for operation in operations]
    components = schemas.components(kind for _, operation in tagged for kind in operation.kinds)
    paths: dict[str, Schema] = {}
    for tag, operation in tagged:
        method, path = operation.call.split()
        paths.setdefault(path, {})[method.lower()] = {"tags": [tag]} | operation.describe(components)
    queries = {operation.query.__name__ for _, operation in tagged if operation.query}
    package = metadata("whicharm")
    return {
        "openapi": "3.1.0",
        "info": {
            # Generators name a client after the title, and `whicharm-client` is taken.
            "title": "Whicharm API",
            "version": package["Version"],
            "summary": package["Summary"],
            "description": _DESCRIPTION,
        },
        "tags": [{"name": tag} for tag in _BY_TAG],
        "paths": paths,
        "components": {
            "schemas": {
                name: schemas.with_defaults_in_words(components[name])
                for name in sorted(components.keys() - queries)
            },
            "securitySchemes": SECURITY_SCHEMES,
        },
    }
