"""True success rates for simulated visitors, steady or by period, from a results file or the command line."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple, Self

import numpy as np

from whicharm.model.definition import MAX_VARIANTS
from whicharm.offline.files.names import loosely
from whicharm.offline.files.results.outcomes import AMOUNTS, PastTest
from whicharm.offline.files.results.reader import ResultsFile, read_outcomes, read_results
from whicharm.offline.files.times import readings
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
    """Returns an experiment's name, its rates, and each variant's text in the `headline` column, if any.

    With `name` None, the file must hold just one experiment.
    """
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
    if (
        outcomes.event_means
        or outcomes.scale >= AMOUNTS
        or any(sample.mean > 1 for sample in variants.values())
    ):
        remedy = "Name a column of 0 and 1 with --reward-column, or compare amounts with `whicharm analyze`."
        raise bad_file(path, f"its outcomes are amounts, and simulated visitors succeed or fail. {remedy}")
    # One row for each variant is a steady experiment, whatever dates its rows carry.
    if sum(variant in counts for counts in by_period.values() for variant in variants) <= len(variants):
        return Rates.steady({variant: sample.mean for variant, sample in variants.items()})
    time_column = "date" if "date" in outcomes.columns else "period"
    try:
        if "" in by_period:
            raise ValueError("a cell is empty")
        labels = _in_order(list(by_period), are_dates=time_column == "date")
    except ValueError as error:
        raise bad_file(path, f"column `{outcomes.columns[time_column]}`: {error}.") from None
    counts = np.array([[by_period[label].get(each, (0, 0)) for each in variants] for label in labels], float)
    return _filled(list(variants), *counts[counts[..., 0].any(-1)].transpose(2, 0, 1))


def _filled(names: list[str], trials: Floats, successes: Floats) -> Rates:
    """Builds Rates from (periods, variants) counts, imputing a rate wherever a variant had no trials.

    That rate is the period's pooled rate, times the variant's ratio of observed to expected successes.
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


def _in_order(labels: Sequence[str], are_dates: bool) -> list[str]:
    """Sorts the labels of periods by time, or raises a ValueError that is worded for the user.

    Dates, and numbered labels such as `week 3`, are sorted by value. Other labels keep the file's order.
    """
    numbered = [re.fullmatch(r"(\D*)(\d+)", loosely(label)) for label in labels]
    if all(match and numbered[0] and match[1] == numbered[0][1] for match in numbered):
        return sorted(labels, key=lambda label: int(re.sub(r"\D", "", label)))
    orders = {
        tuple(label for _, label in sorted(zip(times, labels, strict=True))) for times in _readings(labels)
    }
    if len(orders) > 1:
        raise ValueError("the dates could be day first or month first. Write the dates as 2026-01-31")
    if not orders and are_dates:
        odd = next((label for label in labels if not _readings([label])), None)
        cause = f"{odd[:60]!r} is not a date" if odd else "the dates are not all spelled alike"
        raise ValueError(f"{cause}. Write the dates as 2026-01-31, or name the column `period`")
    return list(orders.pop() if orders else labels)


def _readings(labels: Sequence[str]) -> list[list[float]]:
    """Parses the labels by each date format that fits them all. Returns their times in seconds, by format."""
    with suppress(ValueError):
        return [[datetime.fromisoformat(label).timestamp() for label in labels]]
    return [[(each - datetime.min).total_seconds() for each in own] for own in readings(labels).values()]
