"""`whicharm migrate`."""

import os
from contextlib import ExitStack, closing

import click

from whicharm.cli.options import json_option, settings_option
from whicharm.cli.tables import print_json
from whicharm.history import schema
from whicharm.history.database import Database
from whicharm.runtime import folder
from whicharm.runtime.settings import Settings


@click.command("migrate")
@json_option
@settings_option
def command(settings: Settings, as_json: bool) -> None:
    """Bring the database up to this version's schema, as `serve` does at its start.

    \b
    Example:
      WHICHARM_DATABASE_URL=postgresql://whicharm@db/whicharm whicharm migrate
    """
    os.umask(0o077)
    with ExitStack() as stack:
        if settings.database_in_data_dir and not settings.data_dir.exists():
            stack.enter_context(folder.held(settings.data_dir))
        schema.migrate(stack.enter_context(closing(Database(settings.database_url))))
    if as_json:
        print_json({"revision": schema.head()})
    else:
        click.echo(f"The database is at schema {schema.head()}, the latest.")
