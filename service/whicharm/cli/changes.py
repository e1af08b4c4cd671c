"""`whicharm changes`."""

from itertools import islice

import click
import msgspec

from whicharm.cli.connection import connected, service_options
from whicharm.cli.output import print_json, print_line
from whicharm.history.changes import Change
from whicharm.plain.labels import reworded
from whicharm.plain.numbers import moment
from whicharm.runtime.settings import Settings
from whicharm.web.dashboard.changes import described


@click.command("changes")
@click.argument("name", required=False)
@click.option(
    "--limit", type=click.IntRange(1, 10**9), default=50, show_default=True, help="The most to show."
)
@service_options
def command(name: str | None, limit: int, url: str | None, as_json: bool, settings: Settings) -> None:
    """Show who changed what, the latest first: of the experiment NAME, or of everything.

    Without NAME, it covers keys and erasures too.

    \b
    Example:
      whicharm changes checkout
    """
    with connected(settings, url) as client:
        entries = list(islice(client.admin.log(name), limit))
    if as_json:
        print_json({"changes": entries})
        return
    for change in msgspec.json.decode(msgspec.json.encode(entries), type=list[Change]):
        subject = f"{change.experiment}: " if change.experiment else ""
        reason = f". {reworded(change.reason)}" if change.reason else ""
        print_line(
            f"{moment(change.at)}  {change.actor or 'the service'}  {subject}{described(change)}{reason}"
        )
    if not entries:
        click.echo("No experiment has had this name." if name else "Nothing has been changed yet.")
