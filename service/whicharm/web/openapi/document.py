"""The whole OpenAPI document."""

from functools import cache
from importlib.metadata import metadata

from whicharm.web.openapi import schemas
from whicharm.web.openapi.calls import DECISIONS, EXPERIMENTS, OPENFEATURE, RESULTS, STATUS, USERS
from whicharm.web.openapi.operation import SECURITY_SCHEMES
from whicharm.web.openapi.schemas import Schema

_BY_TAG = {
    "Experiments": EXPERIMENTS,  # first, since the other examples need the experiment that its first creates
    "Decisions": DECISIONS,
    "Results": RESULTS,
    "Users": USERS,
    "OpenFeature": OPENFEATURE,
    "Status": STATUS,
}
_DESCRIPTION = (
    "A body is read as JSON whatever its `Content-Type`, and a refused request changes nothing."
    " Rules that span fields, or that depend on the experiment, are checked beyond these schemas."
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
