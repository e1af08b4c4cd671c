"""`whicharm experiments` and its subcommands, which call a running service's admin API."""

import json
import math
from collections import Counter
from itertools import combinations
from typing import get_args

import click

from whicharm.cli.connection import connected, service_options
from whicharm.cli.options import float_option
from whicharm.cli.output import print_json, print_line, print_rows
from whicharm.client import Client
from whicharm.client.transport import Json
from whicharm.model.states import State
from whicharm.problems import Problem, bad_file, invalid
from whicharm.runtime.settings import Settings
from whicharm.web.messages import MAX_ADMIN_BODY_BYTES, MIB

_STATES = click.Choice(get_args(State), case_sensitive=False)

_PAYLOAD_CHARACTERS = 40
_TAGS_CHARACTERS = 30
_CHANGE_CHARACTERS = 200


@click.group("experiments")
def command() -> None:
    """List, create, show, change and apply the experiments of a running service.

    \b
    Example:
      whicharm experiments list
    """


@command.command("list")
@click.option("--state", type=_STATES, help="Only those in this state.")
@click.option("--search", help="Only those with this text in their name, description or a tag.")
@service_options
def list_(
    state: State | None, search: str | None, url: str | None, as_json: bool, settings: Settings
) -> None:
    """List the experiments.

    \b
    Example:
      whicharm experiments list --state running
    """
    with connected(settings, url) as client:
        definitions = list(client.admin.experiments(state=state, q=search))
    if as_json:
        print_json({"experiments": definitions})
    elif definitions:
        _print_definitions(definitions)
    elif state or search:
        click.echo("No experiment matches.")
    else:
        click.echo("There are no experiments yet. Make one with `whicharm experiments create FILE`.")


@command.command()
@click.argument("file")
@service_options
def create(file: str, url: str | None, as_json: bool, settings: Settings) -> None:
    """Create an experiment from its JSON in FILE, or on standard input for `-`. Repeating it is safe.

    FILE holds one JSON object, in UTF-8 or UTF-16. A field that is given twice is refused.

    \b
    Example:
      echo '{"name": "checkout", "variants": ["old", "new"]}' | whicharm experiments create -
    """
    definition = _read_object(file)
    with connected(settings, url) as client:
        _print(client.admin.create(definition), as_json)


@command.command()
@click.argument("name")
@service_options
def show(name: str, url: str | None, as_json: bool, settings: Settings) -> None:
    """Show an experiment's definition. `whicharm report` has its results.

    \b
    Example:
      whicharm experiments show checkout
    """
    with connected(settings, url) as client:
        _print(client.admin.experiment(name), as_json)


@command.command()
@click.argument("name")
@click.argument("file", required=False)
@click.option("--state", type=_STATES, help="The new state. `archived` is final.")
@click.option("--winner", metavar="VARIANT", help="Conclude, and serve this variant to the whole audience.")
@click.option("--enable", metavar="VARIANT", multiple=True, help="Serve this variant again.")
@click.option("--disable", metavar="VARIANT", multiple=True, help="Stop serving this variant.")
@click.option("--retire", metavar="VARIANT", multiple=True, help="Take this variant out for good.")
@float_option("--traffic", type=click.FloatRange(0, 1), help="The share of visitors to enrol.")
@click.option("--description", help="The new description.")
@click.option("--tag", metavar="TAG", multiple=True, help="Add this tag.")
@click.option("--untag", metavar="TAG", multiple=True, help="Remove this tag.")
@service_options
def update(
    name: str,
    file: str | None,
    enable: tuple[str, ...],
    disable: tuple[str, ...],
    retire: tuple[str, ...],
    tag: tuple[str, ...],
    untag: tuple[str, ...],
    url: str | None,
    as_json: bool,
    settings: Settings,
    **fields: str | float | None,
) -> None:
    """Change an experiment. Give the new values as options, or as JSON in FILE (`-` is standard input).

    An option overrides FILE. New variants go in FILE. Repeat --enable, --disable, --retire, --tag and --untag
    for several. Tags and the description can be changed even once it is archived.

    \b
    Example:
      whicharm experiments update checkout --winner new
    """
    patch: Json = {field: value for field, value in fields.items() if value is not None}
    if file is None and not (patch or enable or disable or retire or tag or untag):
        raise invalid("FILE", "or an option such as `--state` is needed, to say what to change.")
    if "winner" in patch:
        patch.setdefault("state", "concluded")
    patch = ({} if file is None else _read_object(file)) | patch
    with connected(settings, url) as client:
        if enable or disable:
            if "variants" in patch:
                raise invalid("variants", "is in FILE, so set `enabled` there, not by --enable or --disable.")
            patch["variants"] = _switches(client.admin.experiment(name), enable, disable)
        if retire:
            if not isinstance(listed := patch.get("variants", []), list):
                raise invalid("variants", "must be a list.")
            patch["variants"] = [*listed, *({"name": each, "retired": True} for each in retire)]
        if tag or untag:
            if "tags" in patch:
                raise invalid("tags", "is in FILE, so list them all there, not by --tag or --untag.")
            kept = [each for each in client.admin.experiment(name)["tags"] if each not in untag]
            patch["tags"] = list(dict.fromkeys([*kept, *tag]))
        _print(client.admin.update(name, patch), as_json)


@command.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--dry-run", is_flag=True, help="Only print what would change.")
@service_options
def apply(files: tuple[str, ...], dry_run: bool, url: str | None, as_json: bool, settings: Settings) -> None:
    """Make the service match the definition in each FILE, and print the difference.

    Only the fields that a file names are changed, and never the state. An unlisted variant is disabled.

    \b
    Example:
      whicharm experiments apply experiments/*.json --dry-run
    """
    definitions = {file: _read_object(file) for file in files}
    results: list[Json] = []
    with connected(settings, url) as client:
        # Every file is checked before any is applied.
        plans = {file: _apply(client, file, definitions[file], dry_run=True) for file in definitions}
        _check_together(plans)
        for file, plan in plans.items():
            is_done = dry_run or plan["action"] == "unchanged"
            result = plan if is_done else _apply(client, file, definitions[file], dry_run=False)
            results.append(
                {"name": result["after"]["name"], "action": result["action"], "changes": _changes(result)}
            )
            if not as_json:
                _print_changes(results[-1], dry_run)
    if as_json:
        print_json({"dry_run": dry_run, "experiments": results})


def _apply(client: Client, file: str, definition: Json, dry_run: bool) -> Json:
    try:
        return client.admin.apply(definition, dry_run=dry_run)
    except Problem as problem:
        raise bad_file(file, problem.detail) if problem.status in (409, 413, 422) else problem from None


def _check_together(plans: dict[str, Json]) -> None:
    """Raises a Problem if two files define the same experiment, or overlapping ranges of one layer."""
    for file, other_file in combinations(plans, 2):
        one, other = plans[file]["after"], plans[other_file]["after"]
        if one["name"] == other["name"]:
            raise bad_file(other_file, f"{file} defines {one['name']!r} too. Keep one.")
        mine, theirs = one["layer"], other["layer"]
        if not (mine and theirs) or "archived" in (one["state"], other["state"]):
            continue
        overlaps = max(mine["from"], theirs["from"]) < min(mine["to"], theirs["to"])
        if overlaps and mine["name"] == theirs["name"]:
            raise bad_file(other_file, f"its `layer` overlaps that of {file}.")


def _switches(definition: Json, enable: tuple[str, ...], disable: tuple[str, ...]) -> list[Json]:
    """Returns the `variants` of a patch that enables and disables the named variants."""
    known = {variant["name"] for variant in definition["variants"]}
    switches = []
    for option, names in (("--enable", enable), ("--disable", disable)):
        for name in names:
            if name not in known:  # The service would take a mistyped name for a new variant.
                raise invalid(option, f"must name a variant of {definition['name']}; {name!r} is none.")
            switches.append({"name": name, "enabled": option == "--enable"})
    return switches


def _read_object(path: str) -> Json:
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
    """An `object_pairs_hook` that refuses duplicate keys, where `json.loads` would keep only the last."""
    for field, count in Counter(field for field, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{field!r} is given more than once in one object. Keep one.")
    return dict(pairs)


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text[:60]} is not a finite number, which JSON needs.")
    return value


def _print_definitions(definitions: list[Json]) -> None:
    has_tags = any(definition["tags"] for definition in definitions)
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
        | ({"tags": _short(", ".join(definition["tags"]), _TAGS_CHARACTERS)} if has_tags else {})
        for definition in definitions
    )


def _print(definition: Json, as_json: bool) -> None:
    (print_json if as_json else _print_definition)(definition)


def _print_definition(definition: Json) -> None:
    shown = {field: value for field, value in definition.items() if value not in (None, "", [], {})}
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
    fields = [
        "direction",
        "reward_range",
        "aggregate",
        "window_seconds",
        "delivery_seconds",
        "public",
        "guardrail",
    ]
    print_rows({"metric": each["name"]} | {field: _text(each[field]) for field in fields} for each in metrics)


def _changes(applied: Json) -> list[Json]:
    """Lists the fields that a reply of /admin/apply shows as changed, each with its `before` and `after`."""
    if applied["before"] is None:
        return []
    before, after = _flattened(applied["before"]), _flattened(applied["after"])
    # A variant that has retired is no longer listed.
    after |= {field: True for field in before if field not in after and field.endswith("].retired")}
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


def _print_changes(result: Json, dry_run: bool) -> None:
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
