"""`whicharm serve`, and its startup banner of example calls."""

import os
import shlex
import sys
from pathlib import Path

import click

from whicharm.cli.options import settings_option
from whicharm.runtime import keyfile, logs, node
from whicharm.runtime.settings import Settings
from whicharm.web.auth import Keys
from whicharm.web.first_calls import FIRST_CALLS


@click.command("serve", context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", envvar="WHICHARM_HOST", help="The address to listen on.")
@click.option(
    "--port",
    default=8000,
    type=click.IntRange(0, 65535),
    envvar="WHICHARM_PORT",
    help="The port to listen on. 0 takes a free one.",
)
@click.option(
    "--workers",
    # A container sees all of its host's cores, and each worker costs memory.
    default=min(max(os.cpu_count() or 2, 2), 4),
    type=click.IntRange(1, 256),
    envvar="WHICHARM_WORKERS",
    help="How many web processes. By default one per core, from 2 to 4.",
)
@settings_option
def command(host: str, port: int, workers: int, settings: Settings) -> None:
    """Run the service, until Ctrl-C or SIGTERM.

    Migrates the database, then runs the web workers, the history writer and, unless WHICHARM_REDIS_URL
    is set, a private Redis.

    WHICHARM_HOST, WHICHARM_PORT and WHICHARM_WORKERS set the options of those names.

    \b
    Example:
      whicharm serve --port 8000 --workers 4
    """
    logs.configure()

    def ready(url: str, keys: Keys) -> None:
        click.echo(banner(settings, url, keys, sys.stdout.isatty()))

    node.run(settings, host, port, workers, ready)


def banner(settings: Settings, url: str, keys: Keys, on_terminal: bool) -> str:
    """Returns the text that `serve` prints at its start. Keys appear only on a terminal, never in a log."""
    program = shlex.quote(str(Path(sys.argv[0]).absolute()))
    data_dir = f"--data-dir {shlex.quote(str(settings.data_dir))}"
    lines = [f"Whicharm is serving at {url}, with its data in {settings.data_dir}. Ctrl-C stops it."]
    lines += [f"The dashboard is at {url}/ and takes the admin or viewer key.", ""]
    if settings.keys:
        key = "${WHICHARM_ADMIN_KEYS%%,*}"
    elif on_terminal:
        key = keys.admin[0]
        lines += [*keyfile.key_lines(keys), ""]
    else:
        key = f"$({program} keys {data_dir} --role admin)"
    lines += ["In a second terminal, create an experiment, choose a variant and reward it:", ""]
    lines += [f"  {call.curl(url, key)}" for call in FIRST_CALLS]
    lines += ["", "Then see the result, or play simulated visitors:", ""]
    lines += [f"  {program} report checkout {data_dir}"]
    lines += [f"  {program} drive --rates 0.04,0.06 --url {url} {data_dir}", ""]
    if (activate := Path(sys.prefix, "bin", "activate")).exists():
        lines += [f"To type plain `whicharm` there, first run: . {shlex.quote(str(activate))}", ""]
    return "\n".join(lines)
