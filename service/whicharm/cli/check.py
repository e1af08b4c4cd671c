"""`whicharm check`."""

import click

from whicharm.cli.options import json_option, settings_option
from whicharm.cli.tables import print_json, print_line, progress
from whicharm.runtime.maintenance import both_stores
from whicharm.runtime.settings import Settings
from whicharm.sync.audit import audit


@click.command("check")
@json_option
@settings_option
def command(settings: Settings, as_json: bool) -> None:
    """Compare Redis with SQL, and check Redis's settings. Exits with 1 on a fault.

    Where the two differ, `whicharm rebuild` makes Redis agree with SQL.

    \b
    Example:
      whicharm check
    """
    with both_stores(settings) as parts, progress() as bar:
        bar.add_task("Comparing", total=None)
        found = audit(parts.database, parts.store, parts.shards)
    if as_json:
        print_json(found)
    else:
        for label, lines in (("Fault", found.faults), ("Warning", found.warnings)):
            for line in lines:
                print_line(f"{label}: {line}")
        click.echo(f"Experiments checked: {found.experiments:,}. Faults: {len(found.faults):,}.")
    raise SystemExit(0 if found.ok else 1)
