"""The `whicharm` command."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from whicharm.runtime import logs
from whicharm.runtime.loading import load

# Each command's `module:attribute` in this package, and its summary in the help.
COMMANDS = {
    "serve": ("serve:command", "Run the service."),
    "keys": ("keys:command", "Show the data folder's keys, and manage named ones."),
    "experiments": ("experiments:command", "List, create, show and change experiments."),
    "changes": ("changes:command", "Show who changed what, and when."),
    "drive": ("drive:command", "Play simulated visitors against a running service."),
    "rewards": ("rewards:command", "Send a file of rewards to a running service."),
    "report": ("report:command", "Show an experiment's counts, rates, regret and verdict."),
    "export": ("export:command", "Write an experiment's history, a row per trial."),
    "analyze": ("analyze:command", "Report on a finished A/B test, from a file of results."),
    "simulate": ("simulate:command", "Compare policies on known rates, with no server."),
    "evaluate": ("evaluate:command", "Estimate what other policies would have earned."),
    "plan": ("plan:command", "Work out sample sizes and the likely time to a verdict."),
    "migrate": ("stores:migrate", "Bring the database up to this version's schema."),
    "check": ("stores:check", "Compare Redis with SQL, and check Redis's settings."),
    "rebuild": ("stores:rebuild", "Restore Redis from SQL."),
}


class _Commands(click.Group):
    """The group of commands. Each is imported only when called, so quick ones do not wait for SciPy."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return load(f"whicharm.cli.{COMMANDS[cmd_name][0]}") if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Print a character that the locale cannot encode as an escape, instead of failing.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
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
    except Exception as error:
        if not logs.is_expected(error):
            raise
        raise click.ClickException(logs.one_line(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="whicharm")
def main() -> None:
    """A self-hosted decision service for A/B tests.

    \b
    Example:
      whicharm serve
    """
