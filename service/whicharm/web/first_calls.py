"""The three calls that take a new user to a first reward."""

from typing import NamedTuple


class FirstCall(NamedTuple):
    purpose: str
    path: str
    body: str

    def curl(self, url: str, key: str) -> str:
        return f"curl {url}{self.path} -H \"Authorization: Bearer {key}\" -d '{self.body}'"


_EXPERIMENT = '{"name": "checkout", "variants": ["old", "new"]}'
_VISITOR = '{"experiment": "checkout", "user_id": "u42"}'
FIRST_CALLS = (
    FirstCall("Create an experiment.", "/admin/experiments", _EXPERIMENT),
    FirstCall("Ask which variant a user should see.", "/choose", _VISITOR),
    FirstCall("Report it when they convert.", "/reward", _VISITOR),
)
