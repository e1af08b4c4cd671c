"""Definitions at the command line: read from a file, and printed for people."""

import json
import math
from collections import Counter

import click

from whicharm.cli.output import print_line, print_rows
from whicharm.client.transport import Json
from whicharm.problems import bad_file
from whicharm.web.messages import MAX_ADMIN_BODY_BYTES, MIB

_PAYLOAD_CHARACTERS = 40
_CHANGE_CHARACTERS = 200


def read_object(path: str) -> Json:
    with click.open_file(path, "rb") as file:
        content = file.read(MAX_ADMIN_BODY_BYTES + 1)
    source = "standard input" if path == "-" else path
    if len(content) > MAX_ADMIN_BODY_BYTES:
        raise bad_file(source, f"it is over the limit of {MAX_ADMIN_BODY_BYTES // MIB} MiB.")
    if not content.strip():
        raise bad_file(source, "it is empty.")
    try:
        value = json.loads(content, object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
    except UnicodeError:
        raise bad_file(source, "its text is not Unicode. Save it as UTF-8.") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise bad_file(source, f"this is not JSON. {error}.") from None
    except ValueError as error:
        raise bad_file(source, str(error)) from None
    if not isinstance(value, dict):
        raise bad_file(source, "it must hold one JSON object, in braces.")
    return value


def _object(pairs: list[tuple[str, object]]) -> Json:
    """Builds a JSON object, and refuses a repeated field, whose first value would be dropped unnoticed."""
    for field, count in Counter(field for field, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{field!r} is given more than once in one object. Keep one.")
    return dict(pairs)


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text[:60]} is not a finite number, which JSON needs.")
    return value


def print_definitions(definitions: list[Json]) -> None:
    print_rows(
        {
            "experiment": definition["name"] + (" (simulated)" if definition["simulated"] else ""),
            "state": definition["state"],
            "variants": f"{len(definition['variants']):,}",
            "policy": definition["policy"]["name"],
            "goal": definition["goal"],
            "traffic": f"{definition['traffic'] * 100:g}%",
            "recommendation": definition["recommendation"]["action"],
        }
        for definition in definitions
    )


def print_definition(definition: Json) -> None:
    shown = {field: value for field, value in definition.items() if value not in (None, "", [])}
    shown["policy"] = ", ".join(
        value if name == "name" else f"{name} {value}"
        for name, value in definition["policy"].items()
        if value is not None
    )
    variants, metrics = shown.pop("variants"), shown.pop("metrics", [])
    width = max(map(len, shown))
    for field, value in shown.items():
        print_line(f"{field:<{width}}  {_text(value)}")
    print_rows(
        {
            "variant": variant["name"],
            "label": _text(variant["label"]),
            "enabled": _text(variant["enabled"]),
            "weight": f"{variant['weight']:g}",
            "prior": "Beta({alpha:g}, {beta:g})".format(**variant["prior"]) if variant["prior"] else "-",
            "payload": _short(variant["payload"], _PAYLOAD_CHARACTERS),
        }
        for variant in variants
    )
    fields = ["direction", "reward_range", "aggregate", "window_seconds", "public", "guardrail"]
    print_rows({"metric": each["name"]} | {field: _text(each[field]) for field in fields} for each in metrics)


def changes(applied: Json) -> list[Json]:
    """Lists the fields that a reply of /admin/apply shows as changed, each with its `before` and `after`."""
    if applied["before"] is None:
        return []
    before, after = _flattened(applied["before"]), _flattened(applied["after"])
    return [
        {"field": field, "before": before.get(field), "after": value}
        for field, value in after.items()
        # Compared as JSON text, since in Python `True == 1`.
        if json.dumps(before.get(field), sort_keys=True) != json.dumps(value, sort_keys=True)
    ]


def _flattened(definition: Json) -> Json:
    fields = {field: value for field, value in definition.items() if field not in ("variants", "metrics")}
    for listed in ("variants", "metrics"):
        for item in definition[listed]:
            fields |= {f"{listed}[{item['name']}].{field}": value for field, value in item.items()}
    return fields


def print_changes(result: Json, dry_run: bool) -> None:
    would = "would be " if dry_run and result["action"] != "unchanged" else ""
    print_line(f"{result['name']}: {would}{result['action']}")
    for change in result["changes"]:
        print_line(f"  {change['field']}: {_short(change['before'])} -> {_short(change['after'])}")


def _short(value: object, most: int = _CHANGE_CHARACTERS) -> str:
    text = _text(value)
    return text if len(text) <= most else text[: most - 1] + "…"


def _text(value: object) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
