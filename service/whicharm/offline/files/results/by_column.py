"""Reads results with a column per variant: an outcome in each cell, or rows of trials and successes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from whicharm.inference.fixed_horizon import Sample
from whicharm.offline.files import cells, names
from whicharm.offline.files.columns import Wanted, key, matches
from whicharm.offline.files.results import by_variant
from whicharm.offline.files.results.outcomes import BINARY, SHARES, PastTest, UserOutcomes, scales
from whicharm.offline.files.results.roles import HEADERS, ColumnRoles
from whicharm.offline.files.results.source import ResultsFile, Source
from whicharm.offline.files.table import CHUNK_ROWS, Chunk, Table
from whicharm.problems import bad_file

_TIMES = {"date", "period", "day", "week", "month", "time", "timestamp"}
_NOTES = {"note", "notes", "comment", "comments", "remark", "remarks"}
# Headers that never name a variant, as `key` normalises them.
_ROW_LABELS = {"", "id", "#", "index", "row", "round", "unnamed:0", "metric", "total", *_TIMES, *_NOTES}
_LEAST_MARKED_ROWS = 10
_CHUNK_CELLS = 10 * CHUNK_ROWS
_SUMMARY = Wanted(["trials", "successes"], headers=HEADERS)
# A chunk's name for the first column, which may label the rows. No header is padded, so no variant has it.
_LABEL = " label"
_HAS_DATES = (
    "its rows have dates, so its numbers may be totals and not each user's outcome. Give a row for each "
    "variant and date, with its trials and successes; or delete the dates, if each cell is one user's."
)


def variant_places(roles: ColumnRoles) -> list[int]:
    """Returns the positions of the variants' columns, or [] if the file does not have a column per variant.

    It has that shape if its rows are labelled as trials and successes, or its headers look like variants.
    """
    found = {at: each for at, each in enumerate(roles.columns) if key(each.header) not in _ROW_LABELS}
    if _is_summary(roles.table):
        return [place for place in found if place]
    user = roles.find("user")
    found = {at: each for at, each in found.items() if each is not user and not each.counts_rows}
    values = [set(each.numbers.values()) for each in found.values()]
    # A column of 0 and 1 beside amounts is a flag, not a variant. Up to two odd cells do not make amounts.
    has_flag = {0, 1} in values and any(len(each - {0, 1}) > 2 for each in values)
    # One-hot columns, with a single 1 in every row, mark each user's group and are no outcomes.
    numbers = [[each.numbers.get(text) for text in each.cells] for each in found.values()]
    is_one_hot = [set(row) == {0, 1} and row.count(1) == 1 for row in zip(*numbers, strict=True)]
    are_marks = len(is_one_hot) >= _LEAST_MARKED_ROWS and all(is_one_hot)
    are_named = names.are_variants([each.header for each in found.values()])
    return list(found) if are_named and not (has_flag or are_marks) else []


def source(table: Table, places: Sequence[int]) -> Source:
    variants: dict[str, int] = {}
    for place in places:
        if variants.setdefault(name := names.plainly(table.header[place]).strip(), place) != place:
            raise bad_file(table.path, f"more than one column is named `{name}`.")
    return Source(table, "column_per_variant", variants)


def read(sources: Sequence[Source], file: ResultsFile) -> dict[str, PastTest]:
    outcomes, rewards = PastTest("column_per_variant", {}), UserOutcomes(file)
    for each in sources:
        own = _totals(each) if _is_summary(each.table) else _trials(each, rewards, file.missing_reward)
        for variant, sample in own.variants.items():
            outcomes.variants[variant] = outcomes.variants.get(variant, Sample()).merged(sample)
        outcomes.scale, outcomes.gaps = max(outcomes.scale, own.scale), outcomes.gaps + own.gaps
    rewards.check(file.name)
    outcomes.failures = list(rewards.failures)
    return {file.experiment: outcomes}


def _is_summary(table: Table) -> bool:
    return all(matches(HEADERS, name, table.sample[0]) for name in _SUMMARY.required)


def _trials(source: Source, rewards: UserOutcomes, missing_reward: float | None) -> PastTest:
    """Reads a file in which each cell is one user's outcome."""
    table = source.table
    outcomes = PastTest("column_per_variant", {}, dict.fromkeys(source.places, Sample()))
    ends = dict.fromkeys(source.places, 0)  # the rows up to each variant's last filled cell
    last_values = dict.fromkeys(source.places, math.nan)  # of the last row; NaN where it is blank
    rows, last = 0, None
    chunk_rows = max(_CHUNK_CELLS // len(source.places), 10)
    for chunk in map(_without_totals, table.chunks(source.places | {_LABEL: 0}, chunk_rows)):
        for variant in source.places:
            filled = ~cells.among(chunk.columns[variant], cells.BLANKS)
            own = replace(chunk, columns={"reward": chunk.columns[variant]}, headers={"reward": variant})
            values = rewards.read(own.only(filled) if missing_reward is None else own)
            outcomes.variants[variant] = outcomes.variants[variant].merged(Sample.of(values))
            outcomes.scale = int(scales(values).max(initial=outcomes.scale))
            if filled.any():
                ends[variant] = rows + int(np.flatnonzero(filled)[-1]) + 1
            if len(filled):
                last_values[variant] = values[-1] if filled[-1] else math.nan
        rows, last = rows + len(chunk.rows), chunk if chunk.rows else last
    if missing_reward is None:
        outcomes.gaps = sum(ends.values()) - int(sum(each.trials for each in outcomes.variants.values()))
    if last and outcomes.scale != BINARY:
        if any(key(header) in _TIMES for header in table.header):
            raise bad_file(table.path, _HAS_DATES)
        are_totals = (
            math.isclose(2 * last_values[name], own.total) for name, own in outcomes.variants.items()
        )
        if rows >= 4 and all(are_totals):
            raise bad_file(table.path, f"row {last.rows[-1]} is the sum of the rows above it. Delete it.")
    return outcomes


def _without_totals(chunk: Chunk) -> Chunk:
    labels = {text for text in set(chunk.columns[_LABEL]) if names.is_total(text)}
    return chunk.only([text not in labels for text in chunk.columns[_LABEL]]) if labels else chunk


def _totals(source: Source) -> PastTest:
    """Reads a summary whose first column labels a row of trials and a row of successes."""
    chunk = next(source.table.chunks(source.places | {_LABEL: 0}))
    positions = _SUMMARY.places(chunk.path, chunk.columns[_LABEL])
    outcomes = PastTest("column_per_variant", {})
    for variant in source.places:
        texts = {name: [chunk.columns[variant][position]] for name, position in positions.items()}
        # Parse each count in its own row first, so that an error names the right row.
        for position in positions.values():
            chunk.only([at == position for at in range(len(chunk.rows))]).numbers(variant, cells.count)
        row = chunk.rows[positions["successes"]]
        turned = Chunk(chunk.path, chunk.separator, [row], texts, dict.fromkeys(texts, variant))
        (sample,) = by_variant.samples(turned, least_trials=1)
        outcomes.variants[variant] = sample
        outcomes.scale = outcomes.scale if sample.total.is_integer() else SHARES
    return outcomes
