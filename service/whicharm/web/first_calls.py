"""The three calls that take a new user to a first reward."""

from typing import NamedTuple


class FirstCall(NamedTuple):
    purpose: str
    path: str
    body: str

    def curl(self, url: str, key: str) -> str:
        return f"curl {url}{self.path} -H \"Authorization: Bearer {key}\" -d '{self.body}'"


FIRST_CALLS = (
    FirstCall(
        "Create an experiment.", "/admin/experiments", '{"name": "checkout", "variants": ["old", "new"]}'
    ),
    FirstCall(
        "Ask which variant a user should see.", "/choose", '{"experiment": "checkout", "user_id": "u42"}'
    ),
    FirstCall("Report it when they convert.", "/reward", '{"experiment": "checkout", "user_id": "u42"}'),
)
