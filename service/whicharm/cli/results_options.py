"""The options of the commands that read a results file."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from whicharm.cli.options import encoding_option, float_option
from whicharm.offline.files.results.reader import ResultsFile
from whicharm.offline.files.table import TextFile
from whicharm.offline.files.trial_rows import MAX_REWARD
from whicharm.problems import invalid

_COLUMNS = {
    "variant": "The column of FILE that names the variant.",
    "trials": "With a row per variant, the column of its trials.",
    "successes": "With a row per variant, the column of its successes.",
    "reward": "With a row per user, the column of the outcome.",
    "user": "With a row per user, the column of the user's id.",
}


def results_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options on how to read FILE, and passes them with its path as `file: ResultsFile | None`."""

    @wraps(command)
    def with_file(file: Path | None, encoding: str | None, missing_reward: float | None, **rest: Any) -> None:
        columns = {name: header for name in _COLUMNS if (header := rest.pop(f"{name}_column"))}
        if file is None and columns:
            raise invalid(f"--{next(iter(columns))}-column", "names a column of FILE, and no FILE is given.")
        command(file=ResultsFile(TextFile(file, encoding), columns, missing_reward) if file else None, **rest)

    options = [
        click.option(f"--{name}-column", metavar="HEADER", help=text) for name, text in _COLUMNS.items()
    ]
    worth = click.FloatRange(-MAX_REWARD, MAX_REWARD)
    options.append(float_option("--missing-reward", type=worth, help="What an empty outcome is worth."))
    decorated: Callable[..., None] = encoding_option(with_file)
    for option in reversed(options):
        decorated = option(decorated)
    return decorated
