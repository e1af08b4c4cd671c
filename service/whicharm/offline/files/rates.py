"""True success rates for simulated visitors, from a file of totals or from the command line."""

import math
from pathlib import Path

from whicharm.model.definition import MAX_VARIANTS
from whicharm.offline.files import cells
from whicharm.offline.files.table import TextFile, read_table
from whicharm.problems import bad_file, invalid

# Variant to true rate, the control first.
Rates = dict[str, float]
# Variant to its trials and successes.
_Counts = dict[str, tuple[float, float]]
_TOTAL_LABELS = {"total", "totals", "grand total", "sum", "overall", "all variants"}


def read_rates(file: TextFile) -> dict[str, Rates]:
    """Returns each experiment's rates. A file with no `experiment` column holds one, named after the file."""
    path = file.path
    totals: dict[str, _Counts] = {}
    last_rows: dict[str, int] = {}
    spellings: dict[str, str] = {}
    for chunk in read_table(file, ["variant", "trials", "successes"], optional=["experiment"]):
        named = "experiment" in chunk.columns
        rows = zip(
            chunk.texts("experiment") if named else [path.stem] * len(chunk.rows),
            chunk.texts("variant"),
            chunk.numbers("trials", cells.count).tolist(),
            chunk.numbers("successes", cells.count).tolist(),
            strict=True,
        )
        for position, (experiment, variant, trials, successes) in enumerate(rows):
            # A typo in one row would otherwise take that variant out of its experiment unnoticed.
            first = spellings.setdefault(cells.loosely(experiment), experiment)
            if first != experiment:
                raise chunk.bad_cell(position, "experiment", f"is spelled {first!r} above. Use one spelling")
            variants = totals.setdefault(experiment, {})
            if trials < 1 or not trials.is_integer():
                raise chunk.bad_cell(position, "trials", "must be a whole number, 1 or more")
            if successes > trials:
                raise chunk.bad_cell(position, "successes", f"is more than the {trials:.0f} trials")
            if variant in variants:
                raise chunk.bad_cell(position, "variant", "appears twice in one experiment")
            variants[variant] = (trials, successes)
            last_rows[experiment] = chunk.rows[position]
    if not totals:
        raise bad_file(path, "there are no rows under the header.")
    return {name: _rates(path, variants, last_rows[name]) for name, variants in totals.items()}


def _rates(path: Path, variants: _Counts, last_row: int) -> Rates:
    """Returns the variants' rates. A totals row is dropped if it is labelled so, and otherwise refused."""
    rates = {variant: successes / trials for variant, (trials, successes) in variants.items()}
    all_trials, all_successes = map(sum, zip(*variants.values(), strict=True))
    half = next((name for name, (trials, _) in variants.items() if 2 * trials == all_trials), None)
    if half is None or len(variants) < 3:
        return rates
    if cells.loosely(half).rstrip(": ") in _TOTAL_LABELS:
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
    if not 2 <= len(rates) <= MAX_VARIANTS:
        count = "one variant" if len(rates) == 1 else f"{len(rates):,} variants"
        raise bad_file(path, f"experiment {name!r} has {count}, and needs 2 to {MAX_VARIANTS:,}.")
    return rates


def parse_rates(text: str, option: str = "--rates") -> Rates:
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
