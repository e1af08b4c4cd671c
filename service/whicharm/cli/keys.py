"""`whicharm keys`, which reads the data folder, and its subcommands, which call a running service."""

from datetime import UTC, datetime
from typing import get_args

import click

from whicharm.cli.connection import connected, service_options
from whicharm.cli.options import is_given, json_option, settings_option
from whicharm.cli.output import print_json, print_rows
from whicharm.model.access import AnyRole, Role
from whicharm.problems import invalid
from whicharm.runtime import keyfile
from whicharm.runtime.settings import Settings


@click.group("keys", invoke_without_command=True)
@click.option("--role", type=click.Choice(get_args(Role)), help="Print only this role's key, for a script.")
@settings_option
@json_option
def command(role: Role | None, settings: Settings, as_json: bool) -> None:
    """Show the keys in the data folder, or manage a running service's named keys.

    \b
    Example:
      KEY=$(whicharm keys --role admin)
    """
    if subcommand := click.get_current_context().invoked_subcommand:
        if any(map(is_given, ("role", "settings", "as_json"))):
            raise click.UsageError(f"Put the options after `{subcommand}`.")
        return
    if settings.keys:
        click.echo("Keys are set in the environment, so `serve` ignores the data folder's.", err=True)
    keys = keyfile.read(settings.data_dir)
    if as_json:
        print_json({name: getattr(keys, name) for name in ([role] if role else get_args(Role))})
    else:
        click.echo("\n".join(getattr(keys, role)[:1] if role else keyfile.key_lines(keys)))


def _parse_time(_ctx: click.Context, _option: object, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise invalid("--expires-at", f"takes 2030-01-31 or 2030-01-31T18:00+01:00, not {text!r}.") from None
    return time.replace(tzinfo=time.tzinfo or UTC)


@command.command()
@click.argument("name")
@click.option("--role", type=click.Choice(get_args(AnyRole)), required=True, help="What it may do.")
@click.option(
    "--experiments",
    metavar="PATTERN,...",
    multiple=True,
    help="Its scope: names in which * stands for any text.  [default: no limit]",
)
@click.option(
    "--expires-at",
    metavar="TIME",
    callback=_parse_time,
    help="When it stops working: a date or a time, in UTC unless it has an offset.",
)
@service_options
def create(
    name: str,
    role: AnyRole,
    experiments: tuple[str, ...],
    expires_at: datetime | None,
    url: str | None,
    as_json: bool,
    settings: Settings,
) -> None:
    """Make a key for the person or service NAME, and print it. It cannot be shown again.

    \b
    Example:
      whicharm keys create ana --role admin --experiments 'growth-*'
    """
    patterns = [each.strip() for listed in experiments for each in listed.split(",")]
    with connected(settings, url) as client:
        new = client.admin.create_key(name, role, experiments=patterns or None, expires_at=expires_at)
    if as_json:
        print_json(new)
    else:
        click.echo(new["key"])
        click.echo("Copy it now: it cannot be shown again.", err=True)


@command.command("list")
@service_options
def list_(url: str | None, as_json: bool, settings: Settings) -> None:
    """List the named keys, with their last use.

    \b
    Example:
      whicharm keys list
    """
    with connected(settings, url) as client:
        keys = client.admin.keys()
    if as_json:
        print_json({"keys": keys})
    elif keys:
        print_rows(
            {
                "name": key["name"],
                "role": key["role"],
                "experiments": ",".join(key["experiments"] or ["(no limit)"]),
                "expires (UTC)": _minute(key["expires_at"]),
                "last used (UTC)": _minute(key["last_used_at"]),
            }
            for key in keys
        )
    else:
        click.echo("There are no named keys yet. Make one with `whicharm keys create`.")


@command.command()
@click.argument("name")
@service_options
def revoke(name: str, url: str | None, as_json: bool, settings: Settings) -> None:
    """Revoke the key NAME for good, on every node and in the dashboard.

    \b
    Example:
      whicharm keys revoke ana
    """
    with connected(settings, url) as client:
        client.admin.revoke_key(name)
    if as_json:
        print_json({"revoked": name})
    else:
        click.echo(f"Revoked {name}.")


def _minute(time: str | None) -> str:
    return "never" if time is None else f"{datetime.fromisoformat(time):%Y-%m-%d %H:%M}"
