"""True success rates for simulated visitors, from a file of totals or from the command line."""

import difflib
import math
from pathlib import Path

from whicharm.model.definition import MAX_VARIANTS
from whicharm.offline import cells
from whicharm.offline.table import bad_file, read_table
from whicharm.problems import invalid

# Variant to true rate, the control first.
Rates = dict[str, float]
_TOTAL_LABELS = {"total", "totals", "grand total", "sum"}


def read_rates(path: Path) -> dict[str, Rates]:
    """Each experiment's rates. A file with no `experiment` column holds one, named after the file."""
    totals: dict[str, dict[str, tuple[float, float]]] = {}
    spellings: dict[str, str] = {}
    for chunk in read_table(path, ["variant", "trials", "successes"], optional=["experiment"]):
        named = "experiment" in chunk.columns
        rows = zip(
            chunk.texts("experiment") if named else [path.stem] * len(chunk.rows),
            chunk.texts("variant"),
            chunk.numbers("trials", cells.count).tolist(),
            chunk.numbers("successes", cells.count).tolist(),
            strict=True,
        )
        for position, (experiment, variant, trials, successes) in enumerate(rows):
            # A slip in one row would otherwise take that variant out of its experiment unnoticed.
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
            # A spreadsheet's sum row is no variant.
            if variant.casefold() in _TOTAL_LABELS and trials == sum(n for n, _ in variants.values()):
                continue
            variants[variant] = (trials, successes)
    if not totals:
        raise bad_file(path, "there are no rows under the header.")
    return {
        experiment: {variant: successes / trials for variant, (trials, successes) in variants.items()}
        for experiment, variants in totals.items()
    }


def read_experiment(path: Path, name: str | None) -> tuple[str, Rates]:
    """The named experiment, or the file's only one."""
    experiments = read_rates(path)
    if name is None:
        name = next(iter(experiments))
        if len(experiments) > 1:
            raise bad_file(
                path,
                f"it holds {len(experiments):,} experiments. Name one with --experiment, such as {name!r}.",
            )
    if name not in experiments:
        nearest = difflib.get_close_matches(name, experiments, n=1, cutoff=0)[0]
        raise bad_file(path, f"it holds no experiment {name!r}. The nearest is {nearest!r}.")
    return name, _playable(path, name, experiments[name])


def read_experiments(path: Path) -> list[Rates]:
    return [_playable(path, name, rates) for name, rates in read_rates(path).items()]


def _playable(path: Path, name: str, rates: Rates) -> Rates:
    if not 2 <= len(rates) <= MAX_VARIANTS:
        count = "one variant" if len(rates) == 1 else f"{len(rates):,} variants"
        raise bad_file(path, f"experiment {name!r} has {count}, and needs 2 to {MAX_VARIANTS:,}.")
    return rates


def parse_rates(text: str, option: str = "--rates") -> Rates:
    """`0.04,0.06` gives variants v1 and v2."""
    try:
        rates = [float(part) for part in text.split(",")]
    except ValueError:
        rates = [math.nan]
    if not 2 <= len(rates) <= MAX_VARIANTS or not all(0 <= rate <= 1 for rate in rates):
        raise invalid(option, f"takes two or more numbers from 0 to 1, such as 0.04,0.06, not {text!r}.")
    return {f"v{position}": rate for position, rate in enumerate(rates, 1)}
