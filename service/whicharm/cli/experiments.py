"""`whicharm experiments`."""

from itertools import combinations
from typing import get_args

import click

from whicharm.cli.connection import connected, url_option
from whicharm.cli.definitions import changes, print_changes, print_definition, print_definitions, read_object
from whicharm.cli.options import float_option, json_option, settings_option
from whicharm.cli.output import print_json
from whicharm.client import Client
from whicharm.client.transport import Json
from whicharm.model.states import State
from whicharm.problems import Problem, bad_file, invalid
from whicharm.runtime.settings import Settings

_STATES = click.Choice(get_args(State), case_sensitive=False)


@click.group("experiments")
def command() -> None:
    """List, create, show, change and apply the experiments of a running service.

    \b
    Example:
      whicharm experiments list
    """


@command.command("list")
@click.option("--state", type=_STATES, help="Only those in this state.")
@click.option("--search", help="Only those whose name holds this text.")
@url_option
@json_option
@settings_option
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
        print_definitions(definitions)
    elif state or search:
        click.echo("No experiment matches.")
    else:
        click.echo("There are no experiments yet. Make one with `whicharm experiments create FILE`.")


@command.command()
@click.argument("file")
@url_option
@json_option
@settings_option
def create(file: str, url: str | None, as_json: bool, settings: Settings) -> None:
    """Create an experiment from its JSON in FILE, or on standard input for `-`. Repeating it is safe.

    \b
    Example:
      echo '{"name": "checkout", "variants": ["old", "new"]}' | whicharm experiments create -
    """
    definition = read_object(file)
    with connected(settings, url) as client:
        _print(client.admin.create(definition), as_json)


@command.command()
@click.argument("name")
@url_option
@json_option
@settings_option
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
@click.option("--state", type=_STATES, help="`archived` is final.")
@click.option("--winner", metavar="VARIANT", help="Conclude, and serve this variant to everyone.")
@click.option("--enable", metavar="VARIANT", multiple=True, help="Serve this variant again.")
@click.option("--disable", metavar="VARIANT", multiple=True, help="Stop serving this variant.")
@float_option("--traffic", type=click.FloatRange(0, 1), help="The share of visitors to enrol.")
@click.option("--description", help="Free text.")
@url_option
@json_option
@settings_option
def update(
    name: str,
    file: str | None,
    enable: tuple[str, ...],
    disable: tuple[str, ...],
    url: str | None,
    as_json: bool,
    settings: Settings,
    **fields: str | float | None,
) -> None:
    """Change the fields in the JSON of FILE (`-` is standard input), and those given as options.

    \b
    Example:
      whicharm experiments update checkout --winner new
    """
    patch = {field: value for field, value in fields.items() if value is not None}
    if file is None and not (patch or enable or disable):
        raise invalid("FILE", "or an option such as `--state` is needed, to say what to change.")
    if "winner" in patch:
        patch.setdefault("state", "concluded")
    changes = ({} if file is None else read_object(file)) | patch
    with connected(settings, url) as client:
        if enable or disable:
            if "variants" in changes:
                raise invalid("variants", "is in FILE, so set `enabled` there, not by --enable or --disable.")
            changes["variants"] = _switches(client.admin.experiment(name), enable, disable)
        _print(client.admin.update(name, changes), as_json)


@command.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--dry-run", is_flag=True, help="Only print what would change.")
@url_option
@json_option
@settings_option
def apply(files: tuple[str, ...], dry_run: bool, url: str | None, as_json: bool, settings: Settings) -> None:
    """Make the service match the definition in each FILE, and print the difference.

    Only the fields that a file names are changed, and never the state. An unlisted variant is disabled.

    \b
    Example:
      whicharm experiments apply experiments/*.json --dry-run
    """
    definitions = {file: read_object(file) for file in files}
    results: list[Json] = []
    with connected(settings, url) as client:
        # Every file is checked before any is applied.
        plans = {file: _apply(client, file, definitions[file], dry_run=True) for file in definitions}
        _check_together(plans)
        for file, plan in plans.items():
            is_done = dry_run or plan["action"] == "unchanged"
            result = plan if is_done else _apply(client, file, definitions[file], dry_run=False)
            results.append(
                {"name": result["after"]["name"], "action": result["action"], "changes": changes(result)}
            )
            if not as_json:
                print_changes(results[-1], dry_run)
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


def _print(definition: Json, as_json: bool) -> None:
    (print_json if as_json else print_definition)(definition)
