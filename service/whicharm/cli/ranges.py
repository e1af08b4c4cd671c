"""Numeric options that Click's own types would let NaN through."""

import math

import click

from whicharm.problems import invalid


def _parse_range(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        low = high = math.nan
    if not (high - low >= 1e-9 and max(-low, high) <= 1e15):
        raise invalid("--reward-range", f"takes LOW,HIGH with LOW below HIGH, such as 0,500, not {text!r}.")
    return low, high


def finite(_context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise invalid(option.opts[0], "must be a finite number.")
    return value


# Passes `reward_range: tuple[float, float] | None`.
range_option = click.option(
    "--reward-range",
    "--range",
    metavar="LOW,HIGH",
    callback=_parse_range,
    help="The least and the most a reward can be.",
)
