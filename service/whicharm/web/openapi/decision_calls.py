"""The calls that applications make."""

from whicharm.model.decisions import ChooseRequest, Decision, Outcome, RewardRequest
from whicharm.web.openapi.operation import Operation, json
from whicharm.web.openapi.schemas import ChooseBatch, Decisions, Outcomes, RewardBatch

_ROLES = ("public", "client", "admin")
_VISITOR = {"experiment": "checkout", "user_id": "u42"}
_IN_ORDER = "A result for each request, in order. One that fails is an `error`, and the rest go through."

DECISIONS = (
    Operation(
        "choose",
        "POST /choose",
        "Choose a variant",
        "Without `user_id`, every call is a new trial. Never share a reply among visitors through a cache.",
        _ROLES,
        {200: json("The decision.", Decision)},
        problems=(404, 503),
        body=ChooseRequest,
        example=_VISITOR,
    ),
    Operation(
        "reward",
        "POST /reward",
        "Report a reward",
        "Name the decision or the user. It is safe to send again. Failures need no report.",
        _ROLES,
        {200: json("What became of it.", Outcome)},
        problems=(404, 503),
        body=RewardRequest,
        example=_VISITOR | {"reward": 1},
    ),
    Operation(
        "chooseBatch",
        "POST /choose/batch",
        "Choose many",
        "For any mix of experiments. Each is drawn from one allocation, so keep batches small at first.",
        _ROLES,
        {200: json(_IN_ORDER, Decisions)},
        problems=(503,),
        body=ChooseBatch,
        example={"requests": [_VISITOR, {"experiment": "checkout"}]},
    ),
    Operation(
        "rewardBatch",
        "POST /reward/batch",
        "Report many rewards",
        "For any mix of experiments.",
        _ROLES,
        {200: json(_IN_ORDER, Outcomes)},
        problems=(503,),
        body=RewardBatch,
        example={"requests": [_VISITOR]},
    ),
)
