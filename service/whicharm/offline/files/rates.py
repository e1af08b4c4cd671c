"""True success rates for simulated visitors, from a results file or from the command line."""

import math
from typing import NamedTuple, Self

import numpy as np

from whicharm.model.definition import MAX_VARIANTS
from whicharm.offline.files import periods
from whicharm.offline.files.results.outcomes import AMOUNTS, PastTest
from whicharm.offline.files.results.reader import ResultsFile, read_outcomes, read_results
from whicharm.policies import Floats
from whicharm.problems import bad_file, invalid


class Rates(NamedTuple):
    """The true success rates of one experiment's variants, period by period. Steady rates have one period."""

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
        """Returns the variants' rates at a point in the run, where `progress` goes from 0 to 1."""
        return self.by_period[np.searchsorted(self.shares.cumsum()[:-1], progress, "right")]


def read_experiment(file: ResultsFile, name: str | None) -> tuple[str, Rates, dict[str, str]]:
    """Returns the name, rates and headlines of the named experiment, or of the file's only one."""
    name, outcomes = read_outcomes(file, name)
    return name, _rates(file.name, name, outcomes), outcomes.headlines


def read_experiments(file: ResultsFile) -> list[Rates]:
    return [_rates(file.name, name, outcomes) for name, outcomes in read_results(file).items()]


def _rates(path: str, name: str, outcomes: PastTest) -> Rates:
    variants, by_period = outcomes.variants, outcomes.periods
    if not 2 <= len(variants) <= MAX_VARIANTS:
        count = "one variant" if len(variants) == 1 else f"{len(variants):,} variants"
        raise bad_file(path, f"experiment {name!r} has {count}, and needs 2 to {MAX_VARIANTS:,}.")
    if empty := [variant for variant, sample in variants.items() if not sample.trials]:
        raise bad_file(path, f"variant {empty[0]!r} has no trials.")
    if outcomes.scale >= AMOUNTS or any(sample.mean > 1 for sample in variants.values()):
        remedy = "Name a column of 0 and 1 with --reward-column, or compare amounts with `whicharm analyze`."
        raise bad_file(path, f"its outcomes are amounts, and simulated visitors succeed or fail. {remedy}")
    # One row for each variant is a steady experiment, whatever dates its rows carry.
    if sum(variant in counts for counts in by_period.values() for variant in variants) <= len(variants):
        return Rates.steady({variant: sample.mean for variant, sample in variants.items()})
    time_column = "date" if "date" in outcomes.columns else "period"
    try:
        if "" in by_period:
            raise ValueError("a cell is empty")
        labels = periods.in_order(list(by_period), are_dates=time_column == "date")
    except ValueError as error:
        raise bad_file(path, f"column `{outcomes.columns[time_column]}`: {error}.") from None
    counts = np.array([[by_period[label].get(each, (0, 0)) for each in variants] for label in labels], float)
    return _filled(list(variants), *counts[counts[..., 0].any(-1)].transpose(2, 0, 1))


def _filled(names: list[str], trials: Floats, successes: Floats) -> Rates:
    """Builds Rates from counts by period and variant, estimating the rate wherever a variant had no trials.

    The estimate is the period's pooled rate, times the variant's ratio to the pooled rate in its other
    periods.
    """
    pooled = successes.sum(1, keepdims=True) / trials.sum(1, keepdims=True)
    usual = pooled * successes.sum(0) / np.maximum((pooled * trials).sum(0), 1e-9)
    rates = np.divide(successes, trials, out=np.minimum(usual, 1), where=trials > 0)
    return Rates(names, rates, trials.sum(1) / trials.sum())


def parse_rates(text: str, option: str = "--rates") -> dict[str, float]:
    """Parses rates such as `0.04,0.06`, naming the variants v1, v2 and so on."""
    try:
        rates = [float(part) for part in text.split(",")]
    except ValueError:
        rates = [math.nan]
    if not 2 <= len(rates) <= MAX_VARIANTS or not all(0 <= rate <= 1 for rate in rates):
        raise invalid(option, f"takes two or more numbers from 0 to 1, such as 0.04,0.06, not {text!r}.")
    return {f"v{position}": rate for position, rate in enumerate(rates, 1)}
