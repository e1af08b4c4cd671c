"""The calls that take a new user to a first reward."""

import json
import shlex
from typing import Any, NamedTuple

from whicharm.model.definition import Definition


class FirstCall(NamedTuple):
    purpose: str
    path: str
    body: dict[str, Any]

    def curl(self, url: str, key: str) -> str:
        body = shlex.quote(json.dumps(self.body, ensure_ascii=False))
        return f'curl {url}{self.path} -H "Authorization: Bearer {key}" -d {body}'


_CHOOSE, _REWARD = "Ask which variant a user should see.", "Report it when they convert."
_VISITOR = {"experiment": "checkout", "user_id": "u42"}
FIRST_CALLS = (
    FirstCall(
        "Create an experiment.", "/admin/experiments", {"name": "checkout", "variants": ["old", "new"]}
    ),
    FirstCall(_CHOOSE, "/choose", _VISITOR),
    FirstCall(_REWARD, "/reward", _VISITOR),
)


def first_calls_of(definition: Definition) -> tuple[FirstCall, FirstCall]:
    """Returns a decision and its reward, with every field that this experiment needs."""
    visitor = _VISITOR | {"experiment": definition.name}
    asked: dict[str, Any] = {"segment": definition.segments[0]} if definition.segments else {}
    if definition.features:
        asked["context"] = dict.fromkeys(definition.features, "example")
    answer: dict[str, Any] = {"event_id": "order-1"} if definition.aggregate == "sum" else {}
    if definition.reward_range != (0, 1):
        answer["reward"] = sum(definition.reward_range) / 2
    reward = FirstCall(_REWARD, "/reward", visitor | answer)
    if definition.kind == "duel":
        reward = FirstCall(
            "Report a tie, or send the better one as `preferred`.", "/reward", visitor | {"tie": True}
        )
    return FirstCall(_CHOOSE, "/choose", visitor | asked), reward
