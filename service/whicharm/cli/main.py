"""The `whicharm` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click

from whicharm.runtime import failures

COMMANDS = (
    "serve",
    "keys",
    "experiments",
    "drive",
    "report",
    "export",
    "simulate",
    "evaluate",
    "plan",
    "migrate",
    "check",
    "rebuild",
)


class _Commands(click.Group):
    """Imports a command only when it is called, so that a quick one does not wait for SciPy."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"whicharm.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _one_line_failures():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _one_line_failures():
            return super().invoke(ctx)


@contextmanager
def _one_line_failures() -> Iterator[None]:
    try:
        yield
    except (click.exceptions.NoArgsIsHelpError, BrokenPipeError):
        raise  # Click prints the help, or ends quietly, as after `| head`.
    except click.UsageError as error:
        # Without its context, Click prints the one line and not the usage above it.
        raise click.UsageError(error.format_message()) from error
    except failures.EXPECTED as error:
        raise click.ClickException(failures.one_line(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="whicharm")
def main() -> None:
    """A self-hosted decision service for A/B tests.

    \b
    Example:
      whicharm serve
    """
