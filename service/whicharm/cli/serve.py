import os
import sys

import click

from whicharm.cli.options import settings_option
from whicharm.runtime import logs, node
from whicharm.runtime.banner import banner
from whicharm.runtime.settings import Settings
from whicharm.web.auth import Keys


@click.command("serve", context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", envvar="WHICHARM_HOST", help="The address to listen on.")
@click.option(
    "--port", default=8000, type=click.IntRange(0, 65535), envvar="WHICHARM_PORT", help="0 takes a free one."
)
@click.option(
    "--workers",
    # A container sees all of its host's cores, and each worker costs memory.
    default=min(max(os.cpu_count() or 2, 2), 4),
    type=click.IntRange(1, 256),
    envvar="WHICHARM_WORKERS",
    help="How many web processes.",
)
@settings_option
def command(host: str, port: int, workers: int, settings: Settings) -> None:
    """Run the service, until Ctrl-C or SIGTERM.

    Migrates the database, then runs the web workers, the history writer and, unless WHICHARM_REDIS_URL
    is set, a private Redis.

    \b
    Example:
      whicharm serve --port 8000 --workers 4
    """
    logs.configure()

    def ready(url: str, keys: Keys) -> None:
        click.echo(banner(settings, url, keys, sys.stdout.isatty()))

    node.run(settings, host, port, workers, ready)
