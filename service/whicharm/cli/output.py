"""Results on a terminal: tables for people, JSON for programs."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence

import click
import msgspec
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

# A terminal obeys control characters, and Unicode direction overrides reorder the figures beside a name.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_UNWRAPPED_COLUMNS = 2000


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table whose first column holds names, which may wrap, and whose others hold figures."""
    table = Table(
        Column(headers[0], overflow="fold"),
        *(Column(header, justify="right", no_wrap=True) for header in headers[1:]),
        box=box.SIMPLE_HEAD,
        padding=(0, 0, 0, 1),
        pad_edge=False,
    )
    for row in rows:
        table.add_row(*(Text(_escape(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else _UNWRAPPED_COLUMNS).print(table)


def print_rows(rows: Iterable[Mapping[str, str]]) -> None:
    """Prints a table whose rows are each a dict of header to cell. Prints nothing if there are no rows."""
    if listed := list(rows):
        print_table(list(listed[0]), (list(row.values()) for row in listed))


def print_line(text: str) -> None:
    click.echo(_escape(text))


def _escape(text: str) -> str:
    """Backslash-escapes control characters, and characters that stdout cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    safe = _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
    return safe.encode(encoding, "backslashreplace").decode(encoding)


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def progress() -> Progress:
    return Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def figure(value: float | None, style: str = ",.1f") -> str:
    return "-" if value is None else format(value, style)


def between(interval: tuple[float, float] | None, style: str = ",.1f") -> str:
    return "-" if interval is None else f"{interval[0]:{style}} to {interval[1]:{style}}"


def amount(value: float) -> str:
    """Formats a count with thousands separators, and with one decimal only if it is not whole."""
    return f"{value:,.1f}".removesuffix(".0")
