"""Example API calls that take a new user to a first reward, for the start-up banner and the dashboard."""

import json
import shlex
from typing import Any, NamedTuple

from whicharm.model.audience import example_context
from whicharm.model.definition import Definition


class FirstCall(NamedTuple):
    purpose: str
    path: str
    body: dict[str, Any]

    def curl(self, url: str, key: str) -> str:
        body = shlex.quote(json.dumps(self.body, ensure_ascii=False))
        return f'curl {url}{self.path} -H "Authorization: Bearer {key}" -d {body}'


_CHOOSE = "Ask which variant a user should see."
_REWARD = "Report it when they convert."
# By the experiment's kind: the purpose of the call to /reward, and the fields that give the outcome.
_ANSWERS: dict[str, tuple[str, dict[str, Any]]] = {
    "single": (_REWARD, {}),
    "duel": ("Report a tie, or send the better one as `preferred`.", {"tie": True}),
}
_VISITOR = {"experiment": "checkout", "user_id": "u42"}
FIRST_CALLS = (
    FirstCall(
        "Create an experiment.", "/admin/experiments", {"name": "checkout", "variants": ["old", "new"]}
    ),
    FirstCall(_CHOOSE, "/choose", _VISITOR),
    FirstCall(_REWARD, "/reward", _VISITOR),
)


def first_calls_of(definition: Definition) -> tuple[FirstCall, FirstCall]:
    """Returns example calls to /choose and /reward, with every field that this experiment needs."""
    visitor = _VISITOR | {"experiment": definition.name}
    about = {
        "segment": next(iter(definition.segments), None),
        "context": dict.fromkeys(definition.all_attributes, "example") | example_context(definition.audience),
    }
    choose = visitor | {field: value for field, value in about.items() if value}
    purpose, answer = _ANSWERS[definition.kind]
    reward = visitor | answer
    if definition.aggregate != "first":
        reward["event_id"] = "order-1"
    if definition.reward_range != (0, 1):
        reward["reward"] = sum(definition.reward_range) / 2
    return FirstCall(_CHOOSE, "/choose", choose), FirstCall(purpose, "/reward", reward)
