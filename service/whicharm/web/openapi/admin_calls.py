"""The calls that manage experiments, read their results and watch the service."""

from functools import partial

from whicharm.history.export import Row
from whicharm.history.gain import Summary
from whicharm.history.reader import Listing, Search
from whicharm.history.regret import Regret
from whicharm.history.report import Report
from whicharm.model.decisions import Decision
from whicharm.model.definition import Definition, Draft
from whicharm.web.admin_routes import MEDIA_TYPES, Changes, Erased, Erasure, ExportQuery
from whicharm.web.openapi.operation import Operation, Reply, json
from whicharm.web.openapi.schemas import Patch
from whicharm.web.status_routes import Healthy

_write = partial(Operation, roles=("admin",), problems=(404, 409, 503))
_read = partial(Operation, roles=("viewer", "admin"), problems=(404, 503))
_open = partial(Operation, roles=())

EXPERIMENTS = (
    _write(
        "createExperiment",
        "POST /admin/experiments",
        "Create an experiment",
        "Safe to repeat at every deploy. No other call creates an experiment.",
        replies={
            201: json("Created.", Definition),
            200: json("It exists, and this is its original or current definition.", Definition),
        },
        problems=(409, 503),
        body=Draft,
        example={
            "name": "checkout",
            "variants": ["old", {"name": "new", "payload": {"colour": "green"}}],
            "public": True,
        },
    ),
    _read(
        "listExperiments",
        "GET /admin/experiments",
        "List experiments",
        "Follow `next` until it is null.",
        replies={200: json("A page of experiments.", Listing)},
        problems=(503,),
        query=Search,
    ),
    _read(
        "showExperiment",
        "GET /admin/experiments/{name}",
        "Show an experiment",
        "With defaults filled in.",
        replies={200: json("The definition.", Definition)},
    ),
    _write(
        "updateExperiment",
        "PATCH /admin/experiments/{name}",
        "Change an experiment",
        "Changes the fields sent, and keeps counts and users. A change to what past trials mean is refused.",
        replies={200: json("The definition now in force.", Definition)},
        body=Patch,
        example={"variants": [{"name": "bold", "payload": {"colour": "red"}}]},
    ),
    _write(
        "deleteExperiment",
        "DELETE /admin/experiments/{name}",
        "Delete an experiment",
        "Its history goes too. One with trials must be archived first.",
        replies={204: Reply("Deleted.")},
        path_examples={"name": "old-banner"},
    ),
    _read(
        "listChanges",
        "GET /admin/experiments/{name}/changes",
        "List its changes",
        "When, what and by which key.",
        replies={200: json("Every change.", Changes)},
    ),
)

RESULTS = (
    _read(
        "showReport",
        "GET /admin/experiments/{name}/report",
        "Read the report",
        "Holds all that was acknowledged over 2 seconds ago. An undefined figure is null.",
        replies={200: json("Rates, the verdict, the gain and health checks.", Report)},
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
        "Streamed, a row for each trial.",
        replies={200: Reply("A line for each row.", {MEDIA_TYPES["csv"]: str, MEDIA_TYPES["jsonl"]: Row})},
        query=ExportQuery,
    ),
    _read(
        "showSummary",
        "GET /admin/summary",
        "Total all experiments",
        "Simulated experiments are totalled apart.",
        replies={200: json("Trials, rewards and gain.", Summary)},
        problems=(503,),
    ),
)

USERS = (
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
        "Unlinks the user from every experiment, for good. No count changes.",
        replies={200: json("Erased, or never known.", Erased)},
        problems=(503,),
        body=Erasure,
        example={"user_id": "u7"},
    ),
)

STATUS = (
    _open(
        "checkAlive",
        "GET /healthz",
        "Is it alive?",
        "Route traffic by this: a node that cannot count still gives fallbacks.",
        replies={200: json("The process is alive.", Healthy)},
    ),
    _open(
        "checkReady",
        "GET /readyz",
        "Can it count?",
        "Fails while Redis is away or being loaded.",
        replies={200: json("Decisions are counted.", Healthy)},
        problems=(503,),
    ),
    _read(
        "showMetrics",
        "GET /metrics",
        "Read the metrics",
        "For Prometheus.",
        replies={200: Reply("The text exposition format.", {"text/plain": str})},
        problems=(),
    ),
)
