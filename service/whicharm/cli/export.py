"""`whicharm export`."""

import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import get_args

import click

from whicharm.cli.options import settings_option
from whicharm.cli.output import progress
from whicharm.problems import invalid
from whicharm.reports.export import Format
from whicharm.reports.retention import pruned_note
from whicharm.runtime.settings import Settings
from whicharm.runtime.wiring import open_reports

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


@click.command("export")
@click.argument("name")
@click.option(
    "--format",
    type=click.Choice(get_args(Format), case_sensitive=False),
    help="Default: csv, or jsonl for an --output ending in .jsonl, .ndjson or .json.",
)
@click.option("--json", "as_json", is_flag=True, help="Short for --format jsonl.")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A file in place of standard output. Only you can read it, and it replaces an earlier one only"
    " once it is complete.",
)
@settings_option
def command(settings: Settings, name: str, format: Format | None, as_json: bool, output: Path | None) -> None:
    """Write an experiment's history, a row per trial, with user ids.

    \b
    Example:
      whicharm export checkout --output trials.csv
    """
    if as_json and format == "csv":
        raise invalid("--json", "cannot go with --format csv.")
    if format is None:
        format = "jsonl" if as_json or (output and output.suffix.lower() in _JSON_SUFFIXES) else "csv"
    reports = open_reports(settings)
    chunks = reports.export(name, format)
    if since := reports.trials_since(name):
        click.echo(pruned_note(since), err=True)
    if output is None or output == Path("-"):
        # Click ends quietly on a closed pipe, but only if the error is raised here and not at exit.
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()
        return
    try:
        _save(_with_progress(chunks, reports.report(name).trials), output)
    except OSError as error:
        raise invalid("--output", f"cannot be written to {output}: {error.strerror}.") from None


def _with_progress(chunks: Iterable[bytes], trials: int) -> Iterator[bytes]:
    with progress() as bar:
        task = bar.add_task("Exporting", total=trials)
        for chunk in chunks:
            yield chunk
            bar.advance(task, chunk.count(b"\n"))


def _save(chunks: Iterable[bytes], output: Path) -> None:
    """Writes the file atomically, so a failed export leaves no partial file and keeps any earlier one."""
    if output.exists() and not output.is_file():  # A device or a pipe must not be replaced.
        with output.open("wb") as stream:
            stream.writelines(chunks)
        return
    output = output.resolve()
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".whicharm-") as folder:
        draft = Path(folder, output.name)
        draft.touch(0o600)  # It holds user ids.
        with draft.open("wb") as file:
            file.writelines(chunks)
        draft.replace(output)
