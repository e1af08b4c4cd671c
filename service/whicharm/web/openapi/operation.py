"""Describes one API endpoint, and converts it to an OpenAPI operation object."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from whicharm.problems import ProblemBody
from whicharm.web.openapi.schemas import REFERENCE, Schema

JSON = "application/json"

SECURITY_SCHEMES = {
    "bearer": {
        "type": "http",
        "scheme": "bearer",
        "description": "Send your key as `Authorization: Bearer KEY`.",
    },
    "apiKey": {
        "type": "apiKey",
        "in": "header",
        "name": "X-API-Key",
        "description": "OpenFeature's calls also take it as `X-API-Key: KEY`.",
    },
    "publicKey": {
        "type": "apiKey",
        "in": "query",
        "name": "key",
        "description": "A public key, for browsers, can also go as `?key=KEY`."
        " It may only choose without `force` or `eligible`, and reward by `decision_id`.",
    },
}

_PROBLEMS = {
    400: "The body is not JSON.",
    401: "The key is missing, unknown, expired or revoked.",
    403: "The key's role or scope does not allow this.",
    404: "No such experiment, decision, user or key.",
    409: "It conflicts with what is stored.",
    412: "The experiment is no longer as `If-Match` says.",
    413: "The body is too large.",
    422: "A field is unknown or has a wrong value.",
    503: "A store is unreachable, or the service is overloaded. Try again after `Retry-After` seconds.",
}
_IF_MATCH = {
    "name": "If-Match",
    "in": "header",
    "description": "The `ETag` that came with the definition. The call fails if it has changed since.",
    "schema": {"type": "string"},
}
_IN_PATH = {
    "name": ("The experiment's name.", "checkout"),
    "key": ("The experiment's name.", "checkout"),
    "key_name": ("The name that the key was given.", "leaver"),
    "user_id": ("As it was sent to /choose.", "u42"),
}


class ReplySpec(NamedTuple):
    description: str
    # By media type; `str` for plain text.
    content: Mapping[str, type] = {}


def json(description: str, kind: type) -> ReplySpec:
    return ReplySpec(description, {JSON: kind})


class CallFamily(NamedTuple):
    """The authentication schemes and the error format of a family of calls."""

    schemes: tuple[str, ...]
    problem: Mapping[str, type]
    wrong_field: int  # the status for an invalid field


_NATIVE = CallFamily(("bearer",), {"application/problem+json": ProblemBody}, wrong_field=422)


@dataclass(frozen=True)
class Operation:
    id: str
    call: str  # the method and the path
    summary: str
    description: str
    roles: tuple[str, ...]  # empty if no key is needed
    replies: Mapping[int, ReplySpec]
    problems: tuple[int, ...] = (503,)  # error statuses, besides those that `_replies` infers
    body: type | None = None
    example: Any = None
    query: type | None = None
    path_examples: Mapping[str, str] = field(default_factory=dict)
    family: CallFamily = _NATIVE
    takes_scoped_keys: bool = True

    @property
    def kinds(self) -> list[type]:
        replied = [kind for reply in self._replies().values() for kind in reply.content.values()]
        return [kind for kind in (self.body, self.query, *replied) if kind and kind is not str]

    def describe(self, schemas: Mapping[str, Schema]) -> Schema:
        schemes = self.family.schemes + (("publicKey",) if "public" in self.roles else ())
        described: Schema = {
            "operationId": self.id,
            "summary": self.summary,
            "description": self.description + " It needs a key with no scope." * (not self.takes_scoped_keys),
            "security": [{scheme: []} for scheme in schemes] if self.roles else [],
            "x-roles": list(self.roles),
            "x-takes-scoped-keys": self.takes_scoped_keys,
            "parameters": self._path_parameters()
            + self._query_parameters(schemas)
            + [dict(_IF_MATCH)] * (412 in self.problems),
            "responses": {str(status): _response(reply) for status, reply in sorted(self._replies().items())},
        }
        if self.body:
            content = {JSON: {"schema": _schema(self.body), "example": self.example}}
            described["requestBody"] = {"required": True, "content": content}
        return described

    def _replies(self) -> dict[int, ReplySpec]:
        """Returns every possible reply by status, adding the errors implied by a key, body, query or path."""
        statuses = set(self.problems) | ({404} if "{name}" in self.call else set())
        for part, implied in ((self.roles, (401, 403)), (self.body, (400, 413, 422)), (self.query, (422,))):
            statuses.update(implied if part else ())
        causes = defaultdict(list)
        for status in sorted(statuses):
            causes[self.family.wrong_field if status == 422 else status].append(_PROBLEMS[status])
        refusals = {status: ReplySpec(" Or: ".join(causes[status]), self.family.problem) for status in causes}
        if self.body:
            # The server sends this before any route runs, so it is always in the native format.
            refusals[408] = ReplySpec("The body took too long to arrive.", _NATIVE.problem)
        return refusals | dict(self.replies)

    def _path_parameters(self) -> list[Schema]:
        return [
            {
                "name": name,
                "in": "path",
                "required": True,
                "description": _IN_PATH[name][0],
                "schema": {"type": "string", "minLength": 1},
                "example": self.path_examples.get(name, _IN_PATH[name][1]),
            }
            for name in re.findall(r"{(\w+)}", self.call)
        ]

    def _query_parameters(self, schemas: Mapping[str, Schema]) -> list[Schema]:
        fields = schemas[self.query.__name__]["properties"] if self.query else {}
        return [
            {"name": name, "in": "query", "description": schema["description"], "schema": schema}
            for name, schema in fields.items()
        ]


def _schema(kind: type) -> Schema:
    return {"type": "string"} if kind is str else {"$ref": REFERENCE.format(name=kind.__name__)}


def _response(reply: ReplySpec) -> Schema:
    content = {media_type: {"schema": _schema(kind)} for media_type, kind in reply.content.items()}
    return {"description": reply.description} | ({"content": content} if content else {})
