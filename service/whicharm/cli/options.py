"""Options that commands share."""

import math
import os
from functools import partial
from pathlib import Path

import click
from click.core import ParameterSource

from whicharm.problems import invalid
from whicharm.runtime.settings import DEFAULT_DATA_DIR, load

# Passes `settings: Settings`.
settings_option = click.option(
    "--data-dir",
    "settings",
    type=click.Path(file_okay=False, path_type=Path),
    callback=lambda _ctx, _option, data_dir: load(os.environ, data_dir),
    help=f"The data folder.  [default: WHICHARM_DATA_DIR, or ./{DEFAULT_DATA_DIR}]",
)

# Passes `as_json: bool`.
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON in UTF-8, for programs.")


def _parse_range(_ctx: click.Context, _option: object, text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        low = high = math.nan
    if not (high - low >= 1e-9 and max(-low, high) <= 1e15):
        raise invalid("--reward-range", f"takes LOW,HIGH with LOW below HIGH, such as 0,500, not {text!r}.")
    return low, high


def _check_finite(_ctx: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise invalid(option.opts[0], "must be a finite number.")
    return value


# An option that refuses NaN and infinity, which Click's float types let through.
float_option = partial(click.option, callback=_check_finite)

# Passes `reward_range: tuple[float, float] | None`.
range_option = click.option(
    "--reward-range",
    "--range",
    metavar="LOW,HIGH",
    callback=_parse_range,
    help="The least and the most a reward can be.",
)


def _check_encoding(_ctx: click.Context, _option: object, name: str | None) -> str | None:
    try:
        "".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise invalid("--encoding", f"takes a text encoding, such as cp1251, not {name!r}.") from None
    return name


# Passes `encoding: str | None`.
encoding_option = click.option(
    "--encoding", callback=_check_encoding, help="FILE's encoding.  [default: UTF-8, UTF-16 or cp1252]"
)

# Passes `sheet: str | None`.
sheet_option = click.option("--sheet", help="Which sheet of a workbook, if several visible ones hold data.")


def is_given(name: str) -> bool:
    """Returns whether the user typed this parameter on the command line."""
    context = click.get_current_context()
    # Click 8.2 counts an empty list of files as given.
    return context.get_parameter_source(name) is ParameterSource.COMMANDLINE and context.params[name] != ()


def refuse_others(option: str, allowed: set[str]) -> None:
    """Raises "X cannot go with `option`" if the user typed a parameter X that is not in `allowed`."""
    for other in click.get_current_context().command.params:
        if other.name and other.name not in allowed and is_given(other.name):
            name = other.opts[0] if isinstance(other, click.Option) else other.human_readable_name
            raise invalid(name, f"cannot go with {option}.")
