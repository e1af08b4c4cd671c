"""The options of the commands that read a results file."""

import csv
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from whicharm.cli.options import encoding_option, float_option, sheet_option
from whicharm.offline.files.results.reader import ResultsFile
from whicharm.offline.files.table import TextFile
from whicharm.offline.files.trial_rows import MAX_REWARD
from whicharm.problems import invalid

_REWARD = click.FloatRange(-MAX_REWARD, MAX_REWARD)
_COLUMNS = {
    "variant": "The column of FILE that names the variant.",
    "trials": "With a row per variant, the column of its trials.",
    "successes": "With a row per variant, the column of its successes, or of percentages written with %.",
    "mean": "With a row per variant, the column of its mean amount.",
    "sd": "With a row per variant, the column of that amount's standard deviation.",
    "reward": "With a row per user, the column of the outcome. In an export, value:NAME is a further metric.",
    "user": "With a row per user, the column of the user's id.",
}


def results_options(command: Callable[..., None]) -> Callable[..., None]:
    """Decorates a command with the options that say how to read its FILE argument.

    The command receives the paths and those options as one argument, `file`: a ResultsFile, or None.
    """

    @click.option(
        "--variant-columns", metavar="HEADERS", help="With a column per variant, those columns, as red,blue."
    )
    @click.option(
        "--success",
        metavar="WORD",
        help="The outcome that is a success, in any letter case. Any other word is a failure.",
    )
    @float_option("--missing-reward", type=_REWARD, help="What an empty outcome is worth, such as 0.")
    @encoding_option
    @sheet_option
    @wraps(command)
    def with_file(
        file: tuple[Path, ...],
        encoding: str | None,
        sheet: str | None,
        missing_reward: float | None,
        success: str | None,
        variant_columns: str | None,
        **rest: Any,
    ) -> None:
        columns = {name: header for name in _COLUMNS if (header := rest.pop(f"{name}_column"))}
        if file:
            first, *more = (TextFile(path, encoding, sheet) for path in file)
            variants = next(csv.reader([" ".join((variant_columns or "").split())], skipinitialspace=True))
            return command(file=ResultsFile(first, columns, missing_reward, success, variants, more), **rest)
        if columns:
            raise invalid(f"--{next(iter(columns))}-column", "names a column of FILE, and no FILE is given.")
        for name, value in {"success": success, "variant-columns": variant_columns, "sheet": sheet}.items():
            if value is not None:
                raise invalid(f"--{name}", "says how to read FILE, and no FILE is given.")
        return command(file=None, **rest)

    for name, text in reversed(_COLUMNS.items()):
        with_file = click.option(f"--{name}-column", metavar="HEADER", help=text)(with_file)
    return with_file
