"""Reads results in which each row holds a variant's totals, overall or for one period or segment."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from whicharm.inference.fixed_horizon import Sample
from whicharm.offline.files import cells, names
from whicharm.offline.files.results.outcomes import SHARES, SIGNED, OneMetric, PastTest
from whicharm.offline.files.results.source import ResultsFile, Source
from whicharm.offline.files.table import Chunk
from whicharm.offline.files.trial_rows import RewardReader
from whicharm.problems import Problem, bad_file

_COUNTS = ("trials", "successes", "rate", "mean", "sd")
_MOST_TRIALS = 1e15
_NOTHING = Sample()


class _TotalsRow(NamedTuple):
    path: Path | str
    number: int
    sample: Sample
    others: tuple[str, ...]  # the cells that have no role, such as a segment's name

    def bad(self, complaint: str) -> Problem:
        return bad_file(self.path, f"row {self.number}{complaint}")


def read(sources: Sequence[Source], file: ResultsFile) -> dict[str, PastTest]:
    experiments: dict[str, PastTest] = {}
    # Each experiment's rows, by variant and period.
    groups: dict[str, dict[tuple[str, str], list[_TotalsRow]]] = {}
    spellings, metric = names.Spellings(), OneMetric()
    for source in sources:
        places, headers = source.places, source.headers
        # The columns that have no role, named by their position.
        others = {str(at): at for at in range(len(source.table.header)) if at not in places.values()}
        time_column = next((name for name in ("date", "period") if name in places), None)
        for chunk in source.chunks(others):
            chunk, is_blank = _without_strays(chunk, time_column)
            metric.check(chunk)
            counted = samples(chunk.only([not blank for blank in is_blank]), least_trials=0)
            keys = zip(
                chunk.experiments(file.experiment, spellings).cells(),
                chunk.names("variant"),
                chunk.columns[time_column] if time_column else [""] * len(chunk.rows),
                strict=True,
            )
            for position, (experiment, variant, period) in enumerate(keys):
                if experiment not in experiments:
                    experiments[experiment], groups[experiment] = PastTest("row_per_variant", headers), {}
                outcomes, sample = experiments[experiment], _NOTHING if is_blank[position] else next(counted)
                if is_blank[position]:
                    of_file = f" of {chunk.path}" if file.more else ""
                    outcomes.blank_rows.append(f"{chunk.rows[position]}{of_file}")
                if "mean" in places or not sample.total.is_integer():
                    outcomes.scale = SIGNED if "mean" in places else SHARES
                if "headline" in places and (headline := chunk.columns["headline"][position]):
                    outcomes.headlines[variant] = headline
                rest = tuple(chunk.columns[name][position] for name in others)
                row = _TotalsRow(chunk.path, chunk.rows[position], sample, rest)
                groups[experiment].setdefault((variant, period), []).append(row)
    for experiment, outcomes in experiments.items():
        _add_up(outcomes, groups[experiment])
    return experiments


def samples(chunk: Chunk, least_trials: int) -> Iterator[Sample]:
    """Yields a Sample for each row. Beside `trials`, a row gives `successes`, `rate`, or `mean` and `sd`."""
    trials = chunk.numbers("trials", cells.count).tolist()
    for position, count in enumerate(trials):
        if not (least_trials <= count <= _MOST_TRIALS and count.is_integer()):
            raise chunk.bad_cell(position, "trials", f"must be a whole number, {least_trials} or more")
    if "mean" in chunk.columns:
        means, deviations = (RewardReader(None).numbers(chunk, name).tolist() for name in ("mean", "sd"))
        for position, (count, mean, deviation) in enumerate(zip(trials, means, deviations, strict=True)):
            if deviation < 0:
                raise chunk.bad_cell(position, "sd", "is negative")
            yield Sample(count, count * mean, max(count - 1, 0) * deviation**2)
        return
    column = "rate" if "rate" in chunk.columns else "successes"
    if column == "rate" or all(text.endswith("%") for text in chunk.columns[column]):
        totals = (chunk.numbers(column, cells.rate) * trials).round()
    else:
        totals = chunk.numbers(column, cells.count)
    for position, (count, successes) in enumerate(zip(trials, totals.tolist(), strict=True)):
        if successes > count:
            raise chunk.bad_cell(position, column, f"is more than the {count:.0f} trials")
        yield Sample.of_successes(count, successes)


def _without_strays(chunk: Chunk, time_column: str | None) -> tuple[Chunk, list[bool]]:
    """Returns the chunk without its rows of grand totals, and whether each remaining row has no counts."""
    keys = [chunk.columns[name] for name in ("variant", "experiment", time_column) if name in chunk.columns]
    periods = chunk.columns[time_column] if time_column else [""] * len(chunk.rows)
    totals = {period for period in set(periods) if names.is_total(period)}
    rows = zip(periods, zip(*keys, strict=True), zip(*chunk.columns.values(), strict=True), strict=True)
    chunk = chunk.only(
        [not (period in totals or ("" in key and any(map(names.is_total, row)))) for period, key, row in rows]
    )
    counts = zip(*(chunk.columns[name] for name in _COUNTS if name in chunk.columns), strict=True)
    # A day of 0 trials has no rate or mean either.
    return chunk, [
        (trials == "0" or trials.lower() in cells.BLANKS)
        and all(text.lower() in cells.BLANKS for text in outcome)
        for trials, *outcome in counts
    ]


def _add_up(outcomes: PastTest, groups: dict[tuple[str, str], list[_TotalsRow]]) -> None:
    last_rows: dict[str, _TotalsRow] = {}
    for (variant, period), rows in groups.items():
        parts = _parts(variant, period, rows)
        sample = reduce(Sample.merged, [row.sample for row in parts], _NOTHING)
        outcomes.periods.setdefault(period, {})[variant] = sample.trials, sample.total
        outcomes.variants[variant] = outcomes.variants.get(variant, _NOTHING).merged(sample)
        outcomes.summed_rows += len(parts)
        last_rows[variant] = rows[-1]
    spellings: dict[str, str] = {}
    is_split = sum(map(len, groups.values())) > len(outcomes.variants)
    for variant, sample in outcomes.variants.items():
        row = last_rows[variant]
        if not sample.trials:
            raise row.bad(f", column `{outcomes.columns['trials']}`: {variant!r} has no trials in any row.")
        if is_split and (first := spellings.setdefault(names.loosely(variant), variant)) != variant:
            raise bad_file(row.path, f"variant {first!r} is also spelled {variant!r}. Use one spelling.")
    if not is_split:
        outcomes.summed_rows = 0
    _drop_total(outcomes.variants, last_rows)


def _parts(variant: str, period: str, rows: list[_TotalsRow]) -> list[_TotalsRow]:
    """Returns the rows of one variant and period to add up, leaving out empty rows and labelled subtotals.

    Raises if a row with a period or segment is repeated, if the subtotals' trials do not fit the other rows,
    or if the first or last of three or more rows is the sum of the rest.
    """
    rows = [row for row in rows if row.sample.trials]
    if len(rows) < 2:
        return rows
    # Rows of one period must differ in a segment. Without periods, different counts are enough.
    seen = Counter((row.others, None if period else row.sample) for row in rows)
    for row in reversed(rows):
        if seen[row.others, None if period else row.sample] > 1 and (period or any(row.others)):
            where = "in one period" if period else "with the same cells"
            raise row.bad(f": {variant!r} appears twice {where}. Delete one row, or add the two up.")
    labels = set(filter(names.is_subtotal, {text for row in rows for text in row.others}))
    subtotals = [row for row in rows if not labels.isdisjoint(row.others)]
    parts = [row for row in rows if labels.isdisjoint(row.others)] or rows
    trials, total = (sum(row.sample[at] for row in parts) for at in (0, 1))
    if len(parts) < len(rows) and sum(row.sample.trials for row in subtotals) % trials:
        raise subtotals[0].bad(
            f" is labelled as a total of {variant!r}, and its other rows add up to something else."
            " Keep either it or them."
        )
    for row in (parts[0], parts[-1]) if len(parts) > 2 else ():
        if 2 * row.sample.trials == trials and math.isclose(2 * row.sample.total, total):
            raise row.bad(f" is the sum of the other rows of {variant!r}. Delete it, or them.")
    return parts


def _drop_total(variants: dict[str, Sample], last_rows: dict[str, _TotalsRow]) -> None:
    """Removes a "variant" such as `Total` that sums the others. Refuses an unlabelled sum in last place."""
    all_trials, all_totals, _ = map(sum, zip(*variants.values(), strict=True))
    half = next((name for name, sample in variants.items() if 2 * sample.trials == all_trials), None)
    if half is None or len(variants) < 3:
        return
    if names.is_subtotal(half):
        del variants[half]
    elif half == list(variants)[-1] and math.isclose(2 * variants[half].total, all_totals):
        remedy = "Delete it, or move it up if it is a variant."
        raise last_rows[half].bad(f", {half!r}, is the sum of the rows above it. {remedy}")
