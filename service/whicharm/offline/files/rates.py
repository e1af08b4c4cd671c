"""True success rates for simulated visitors, from a file of totals or from the command line."""

import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from whicharm.model.definition import MAX_VARIANTS
from whicharm.offline.files import cells, periods
from whicharm.offline.files.table import Chunk, TextFile, read_table
from whicharm.policies import Floats
from whicharm.problems import bad_file, invalid

# Variant to its trials and successes.
_Counts = dict[str, tuple[float, float]]
_TOTAL_LABELS = {"total", "totals", "grand total", "sum", "overall", "all variants"}
_TIME_COLUMNS = ("date", "period")


class Rates(NamedTuple):
    """One experiment's true rates. Steady ones have a single period."""

    names: list[str]  # the control first
    by_period: Floats  # (periods, K)
    shares: Floats  # each period's share of the visitors

    @classmethod
    def steady(cls, rates: dict[str, float]) -> Self:
        return cls(list(rates), np.array([list(rates.values())]), np.ones(1))

    @property
    def overall(self) -> Floats:
        return self.shares @ self.by_period

    def at(self, progress: Floats | float) -> Floats:
        """Returns the rates once this share of the visitors has come."""
        return self.by_period[np.searchsorted(self.shares.cumsum()[:-1], progress, "right")]


def read_rates(file: TextFile) -> dict[str, Rates]:
    """Returns each experiment's rates. A file with no `experiment` column holds one, named after the file."""
    path, time_column = file.path, None
    totals: defaultdict[str, defaultdict[str, _Counts]] = defaultdict(lambda: defaultdict(dict))
    last_rows: dict[str, int] = {}
    spellings: dict[str, str] = {}
    for chunk in read_table(file, ["variant", "trials", "successes"], ["experiment", *_TIME_COLUMNS]):
        if time_column := next((name for name in _TIME_COLUMNS if name in chunk.columns), None):
            chunk = _without_totals(chunk, time_column)
        rows = zip(
            chunk.texts("experiment") if "experiment" in chunk.columns else [path.stem] * len(chunk.rows),
            chunk.columns[time_column] if time_column else [""] * len(chunk.rows),
            chunk.texts("variant"),
            chunk.numbers("trials", cells.count).tolist(),
            chunk.numbers("successes", cells.count).tolist(),
            strict=True,
        )
        for position, (experiment, period, variant, trials, successes) in enumerate(rows):
            # A typo in one row would otherwise take that variant out of its experiment unnoticed.
            first = spellings.setdefault(cells.loosely(experiment), experiment)
            if first != experiment:
                raise chunk.bad_cell(position, "experiment", f"is spelled {first!r} above. Use one spelling")
            variants, least = totals[experiment][period], 0 if period else 1
            if trials < least or not trials.is_integer():
                raise chunk.bad_cell(position, "trials", f"must be a whole number, {least} or more")
            if successes > trials:
                raise chunk.bad_cell(position, "successes", f"is more than the {trials:.0f} trials")
            if variant in variants:
                raise chunk.bad_cell(
                    position, "variant", f"appears twice in one {'period' if period else 'experiment'}"
                )
            variants[variant] = (trials, successes)
            last_rows[experiment] = chunk.rows[position]
    if not totals:
        raise bad_file(path, "there are no rows under the header.")
    return {
        name: _over_time(path, by_period, time_column, last_rows[name]) for name, by_period in totals.items()
    }


def _is_total(label: str) -> bool:
    return cells.loosely(label).rstrip(": ") in _TOTAL_LABELS


def _without_totals(chunk: Chunk, time_column: str) -> Chunk:
    """Drops the rows that sum over all periods."""
    pairs = zip(chunk.columns[time_column], chunk.columns["variant"], strict=True)
    return chunk.only([not _is_total(period or variant) for period, variant in pairs])


def _over_time(path: Path, by_period: dict[str, _Counts], time_column: str | None, last_row: int) -> Rates:
    whole: _Counts = {}
    for variants in by_period.values():
        for variant, (trials, successes) in variants.items():
            so_far = whole.get(variant, (0, 0))
            whole[variant] = so_far[0] + trials, so_far[1] + successes
    if unserved := [variant for variant, (trials, _) in whole.items() if not trials]:
        raise bad_file(path, f"variant {unserved[0]!r} has no trials in any period.")
    rates = _rates(path, whole, last_row)
    # One row for each variant is a steady experiment, whatever dates its rows carry.
    if sum(map(len, by_period.values())) == len(whole):
        return Rates.steady(rates)
    spellings: dict[str, str] = {}
    for variant in whole:
        if (first := spellings.setdefault(cells.loosely(variant), variant)) != variant:
            raise bad_file(path, f"variant {first!r} is also spelled {variant!r}. Use one spelling.")
    try:
        if "" in by_period:
            raise ValueError("a cell is empty")
        labels = periods.in_order(list(by_period), are_dates=time_column == "date")
    except ValueError as error:
        raise bad_file(path, f"column `{time_column}`: {error}.") from None
    counts = np.array([[by_period[label].get(name, (0, 0)) for name in rates] for label in labels], float)
    return _filled(list(rates), *counts[counts[..., 0].any(-1)].transpose(2, 0, 1))


def _filled(names: list[str], trials: Floats, successes: Floats) -> Rates:
    """Where a variant was not served, it gets the period's pooled rate times its usual ratio to that."""
    pooled = successes.sum(1, keepdims=True) / trials.sum(1, keepdims=True)
    usual = pooled * successes.sum(0) / np.maximum((pooled * trials).sum(0), 1e-9)
    rates = np.divide(successes, trials, out=np.minimum(usual, 1), where=trials > 0)
    return Rates(names, rates, trials.sum(1) / trials.sum())


def _rates(path: Path, variants: _Counts, last_row: int) -> dict[str, float]:
    """Returns the variants' rates. A totals row is dropped if it is labelled so, and otherwise refused."""
    rates = {variant: successes / trials for variant, (trials, successes) in variants.items()}
    all_trials, all_successes = map(sum, zip(*variants.values(), strict=True))
    half = next((name for name, (trials, _) in variants.items() if 2 * trials == all_trials), None)
    if half is None or len(variants) < 3:
        return rates
    if _is_total(half):
        del rates[half]
    elif half == list(variants)[-1] and math.isclose(2 * variants[half][1], all_successes):
        complaint = f"row {last_row}, {half!r}, is the sum of the rows above it."
        raise bad_file(path, f"{complaint} Delete it, or move it up if it is a variant.")
    return rates


def read_experiment(file: TextFile, name: str | None) -> tuple[str, Rates]:
    """Returns the name and rates of the named experiment, or of the file's only one."""
    path, experiments = file.path, read_rates(file)
    if name is None:
        name = next(iter(experiments))
        if len(experiments) > 1:
            remedy = f"Name one with --experiment, such as {name!r}."
            raise bad_file(path, f"it holds {len(experiments):,} experiments. {remedy}")
    if (match := cells.find_name(name, experiments)) is None:
        nearest = cells.nearest_name(name, experiments)
        raise bad_file(path, f"it holds no experiment {name!r}. The nearest is {nearest!r}.")
    return match, _playable(path, match, experiments[match])


def read_experiments(file: TextFile) -> list[Rates]:
    return [_playable(file.path, name, rates) for name, rates in read_rates(file).items()]


def _playable(path: Path, name: str, rates: Rates) -> Rates:
    if not 2 <= len(rates.names) <= MAX_VARIANTS:
        count = "one variant" if len(rates.names) == 1 else f"{len(rates.names):,} variants"
        raise bad_file(path, f"experiment {name!r} has {count}, and needs 2 to {MAX_VARIANTS:,}.")
    return rates


def parse_rates(text: str, option: str = "--rates") -> dict[str, float]:
    """Parses rates such as `0.04,0.06`, naming the variants v1, v2 and so on."""
    try:
        rates = [float(part) for part in text.split(",")]
    except ValueError:
        rates = [math.nan]
    if not 2 <= len(rates) <= MAX_VARIANTS or not all(0 <= rate <= 1 for rate in rates):
        raise invalid(option, f"takes two or more numbers from 0 to 1, such as 0.04,0.06, not {text!r}.")
    return {f"v{position}": rate for position, rate in enumerate(rates, 1)}


def read_headlines(file: TextFile, experiment: str) -> dict[str, str]:
    """Returns the experiment's headlines by variant, for the variants that have one."""
    headlines: dict[str, str] = {}
    if not file.path.is_file():  # A pipe has been read already, for its rates.
        return headlines
    for chunk in read_table(file, ["variant", "trials", "successes"], optional=["experiment", "headline"]):
        if "headline" not in chunk.columns:
            break
        names = chunk.columns.get("experiment", [experiment] * len(chunk.rows))
        rows = zip(names, chunk.columns["variant"], chunk.columns["headline"], strict=True)
        headlines |= {variant: text for name, variant, text in rows if name == experiment and text}
    return headlines
