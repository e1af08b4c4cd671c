"""Serves the OpenAPI document at /openapi.json, and as HTML at /docs. Neither needs a key."""

import json
import re
import shlex

from flask import Blueprint, Response, render_template
from markupsafe import Markup, escape

from whicharm.model.validation import PATTERN_IN_WORDS
from whicharm.web.api.flask_io import reply
from whicharm.web.openapi.document import document
from whicharm.web.openapi.operation import JSON
from whicharm.web.openapi.schemas import Schema, portable

_PATTERNS = {portable(pattern): words for pattern, words in PATTERN_IN_WORDS.items()}
_BOUNDS = (
    ("minimum", "maximum", "{} to {}"),
    ("exclusiveMinimum", "exclusiveMaximum", "above {} and below {}"),
    ("minLength", "maxLength", "{} to {} characters"),
    ("minItems", "maxItems", "{} to {} items"),
)


def blueprint() -> Blueprint:
    routes = Blueprint("openapi", __name__)

    @routes.get("/openapi.json")
    def spec() -> Response:
        return reply(document())

    @routes.get("/docs")
    def page() -> str:
        spec = document()
        calls = {
            tag["name"]: [
                (method, path, operation)
                for path, methods in spec["paths"].items()
                for method, operation in methods.items()
                if tag["name"] in operation["tags"]
            ]
            for tag in spec["tags"]
        }
        wording = {helper.__name__: helper for helper in (curl, limits, prose, type_of)}
        return render_template("api.html", spec=spec, calls=calls, wording=wording)

    return routes


def prose(text: str) -> Markup:
    return Markup(re.sub(r"`(.+?)`", r"<code>\1</code>", str(escape(text))))


def type_of(schema: Schema) -> Markup:
    if "$ref" in schema:
        return Markup('<a href="#{0}">{0}</a>').format(schema["$ref"].rpartition("/")[2])
    if "anyOf" in schema:
        return Markup(" or ").join(map(type_of, schema["anyOf"]))
    if "enum" in schema:
        return Markup(" ").join(Markup("<code>{}</code>").format(value or '""') for value in schema["enum"])
    if "prefixItems" in schema:
        return Markup("[{}]").format(Markup(", ").join(map(type_of, schema["prefixItems"])))
    if "items" in schema:
        form = "list of ({})" if "anyOf" in schema["items"] else "list of {}"
        return Markup(form).format(type_of(schema["items"]))
    return escape(schema.get("format") or schema.get("type", "any JSON"))


def limits(schema: Schema) -> list[str]:
    if "prefixItems" in schema:
        return [f"each {limit}" for limit in limits(schema["prefixItems"][0])]
    bounds = [
        form.format(_number(schema.get(low, 0)), _number(schema[high]))
        for low, high, form in _BOUNDS
        if high in schema
    ]
    if "pattern" in schema:
        bounds.append(_PATTERNS[schema["pattern"]])
    options = [limit for option in schema.get("anyOf", ()) for limit in limits(option)]
    of_items = ", ".join(limits(schema["items"])) if "items" in schema else ""
    return bounds + options + ([f"each {of_items}"] if of_items else [])


def curl(operation: Schema, method: str, path: str, url: str) -> str:
    examples = {field["name"]: field["example"] for field in operation["parameters"] if field["in"] == "path"}
    verb = "" if method in ("get", "post") else f"-X {method.upper()} "
    lines = [f"curl {verb}{shlex.quote(url + path.format(**examples))}"]
    if operation["security"]:
        lines.append('-H "Authorization: Bearer $KEY"')
    if body := operation.get("requestBody"):
        lines.append(f"-d {shlex.quote(json.dumps(body['content'][JSON]['example']))}")
    return " \\\n  ".join(lines)


def _number(value: float) -> str:
    return f"{value:.0e}".replace("e+", "e").replace("e0", "e") if abs(value) >= 1e9 else f"{value:,.10g}"
