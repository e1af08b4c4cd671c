"""`whicharm rebuild`."""

import click

from whicharm.cli.options import json_option, settings_option
from whicharm.cli.tables import print_json, progress
from whicharm.model.experiment import SHARDS
from whicharm.runtime.maintenance import both_stores
from whicharm.runtime.settings import Settings


@click.command("rebuild")
@json_option
@settings_option
def command(settings: Settings, as_json: bool) -> None:
    """Restore Redis from SQL: counts, sticky users and reward marks.

    Events still in Redis reach SQL first. While an experiment loads, its decisions fall back and its
    rewards get 503.

    \b
    Example:
      whicharm rebuild
    """
    with both_stores(settings) as parts, progress() as bar:
        rebuilt = sum(
            parts.shards.rebuild(number) for number in bar.track(range(SHARDS), description="Loading")
        )
    if as_json:
        print_json({"experiments": rebuilt})
    else:
        click.echo(f"Redis is restored from SQL. Experiments: {rebuilt:,}.")
