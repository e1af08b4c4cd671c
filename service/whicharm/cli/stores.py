"""`whicharm migrate`, `check` and `rebuild`, which work on the stores directly."""

import os
from contextlib import ExitStack, closing

import click

from whicharm.admin.audit import audit
from whicharm.cli.options import json_option, settings_option
from whicharm.cli.output import print_json, print_line, progress
from whicharm.history import schema
from whicharm.history.database import Database
from whicharm.model.experiment import ALL_SHARDS
from whicharm.reports.retention import pruned_note
from whicharm.runtime import folder
from whicharm.runtime.settings import Settings
from whicharm.runtime.wiring import open_stores


@click.command("migrate")
@json_option
@settings_option
def migrate(settings: Settings, as_json: bool) -> None:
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


@click.command("check")
@json_option
@settings_option
def check(settings: Settings, as_json: bool) -> None:
    """Compare Redis with SQL, and check Redis's settings. Exits with 1 on a fault.

    Compares definitions, counts, sticky users and linked ids, allowing for events that have yet to reach
    SQL. Where the two differ, `whicharm rebuild` makes Redis agree with SQL. A failing job or an empty Redis
    is a fault too; events that were set aside are a warning.

    --json gives `ok`, `experiments`, `faults` and `warnings`, and `trials_since` for pruned experiments.

    \b
    Example:
      whicharm check
    """
    with open_stores(settings) as parts, progress() as bar:
        bar.add_task("Comparing", total=None)
        findings = audit(parts.database, parts.store, parts.shards)
    if as_json:
        print_json(findings)
    else:
        for label, lines in (("Fault", findings.faults), ("Warning", findings.warnings)):
            for line in lines:
                print_line(f"{label}: {line}")
        for name, since in findings.trials_since.items():
            print_line(f"Note: {name}: {pruned_note(since)} Their totals were compared.")
        click.echo(f"Experiments checked: {findings.experiments:,}. Faults: {len(findings.faults):,}.")
    raise SystemExit(0 if findings.ok else 1)


@click.command("rebuild")
@json_option
@settings_option
def rebuild(settings: Settings, as_json: bool) -> None:
    """Restore Redis from SQL: counts, sticky users, links and reward marks.

    Events still in Redis reach SQL first. Shards load one at a time, small experiments first. While an
    experiment loads, its decisions fall back and its rewards get 503.

    \b
    Example:
      whicharm rebuild
    """
    with open_stores(settings) as parts, progress() as bar:
        rebuilt = sum(map(parts.shards.rebuild, bar.track(ALL_SHARDS, description="Loading")))
    if as_json:
        print_json({"experiments": rebuilt})
    else:
        click.echo(f"Redis is restored from SQL. Experiments: {rebuilt:,}.")
