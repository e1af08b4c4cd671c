"""`whicharm keys`."""

from typing import get_args

import click

from whicharm.cli.options import json_option, settings_option
from whicharm.cli.output import print_json
from whicharm.runtime import keyfile
from whicharm.runtime.settings import Settings
from whicharm.web.auth import Role


@click.command("keys")
@click.option("--role", type=click.Choice(get_args(Role)), help="Print only this role's key, for a script.")
@settings_option
@json_option
def command(role: Role | None, settings: Settings, as_json: bool) -> None:
    """Show the keys in the data folder.

    \b
    Example:
      KEY=$(whicharm keys --role admin)
    """
    if settings.keys:
        click.echo("Keys are set in the environment, so `serve` ignores the data folder's.", err=True)
    keys = keyfile.read(settings.data_dir)
    if as_json:
        print_json({name: getattr(keys, name) for name in ([role] if role else get_args(Role))})
    else:
        click.echo("\n".join(getattr(keys, role)[:1] if role else keyfile.key_lines(keys)))
