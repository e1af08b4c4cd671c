"""Reads results with a column per variant: an outcome in each cell, or rows of trials and successes."""

import math
from dataclasses import replace
from itertools import chain

import numpy as np

from whicharm.offline.files import cells, names
from whicharm.offline.files.columns import Headers, Wanted, key
from whicharm.offline.files.results import by_variant
from whicharm.offline.files.results.outcomes import BINARY, SHARES, Outcomes, scales
from whicharm.offline.files.table import CHUNK_ROWS, Chunk, Table
from whicharm.offline.files.trial_rows import Rewards
from whicharm.problems import Problem, bad_file
from whicharm.stats.fixed_horizon import Sample

_TIMES = {"date", "period", "day", "week", "month", "time", "timestamp"}
_NOTES = {"note", "notes", "comment", "comments", "remark", "remarks"}
# Columns that are no variant, as `key` spells them.
_ROW_LABELS = {"", "id", "#", "index", "row", "round", "unnamed:0", "metric", "total", *_TIMES, *_NOTES}
_CHUNK_CELLS = 10 * CHUNK_ROWS


def read(table: Table, headers: Headers, missing_reward: float | None) -> dict[str, Outcomes]:
    known = Wanted(["variant"], headers=headers)
    places = {str(place): place for place in range(len(table.header))}
    chunks = table.chunks(places, max(_CHUNK_CELLS // max(len(places), 1), 10))
    if (first := next(chunks, None)) is None:
        return {}
    if all(known.has(name, first.columns["0"]) for name in ("trials", "successes")):
        return {table.path.stem: _totals(first, Wanted(["trials", "successes"], headers=headers))}
    labels = [
        column
        for column, header in first.headers.items()
        if key(header) in _ROW_LABELS or known.has("user", [header]) or _counts_rows(first.columns[column])
    ]
    columns = [column for column in places if column not in labels]
    are_outcomes = all(_are_outcomes(first.columns[column]) for column in columns)
    if len(columns) < 2 or not are_outcomes or all(cells.is_number(first.headers[each]) for each in columns):
        known.places(table.path, table.header)  # Refuses it, for want of a variant column.
    variants = _variants(first, columns)
    outcomes = Outcomes("column_per_variant", {}, dict.fromkeys(variants.values(), Sample()))
    rewards, last = Rewards(missing_reward), first
    rows, ends = 0, dict.fromkeys(columns, 0)
    for chunk in map(_without_totals, chain([first], chunks)):
        for column, variant in variants.items():
            filled = [text.lower() not in cells.BLANKS for text in chunk.columns[column]]
            own = replace(chunk, columns={column: chunk.columns[column]})
            values = rewards.read(own.only(filled) if missing_reward is None else own, column)
            outcomes.variants[variant] = outcomes.variants[variant].merged(Sample.of(values))
            outcomes.scale = int(scales(values).max(initial=outcomes.scale))
            if any(filled):
                ends[column] = rows + int(np.flatnonzero(filled)[-1]) + 1
        rows, last = rows + len(chunk.rows), chunk if chunk.rows else last
    if missing_reward is None:
        outcomes.gaps = sum(ends.values()) - int(sum(each.trials for each in outcomes.variants.values()))
    if outcomes.scale != BINARY:
        if any(key(header) in _TIMES for header in table.header):
            raise _not_users(table)
        _refuse_a_total(last, variants, outcomes, rows)
    return {table.path.stem: outcomes}


def _variants(chunk: Chunk, columns: list[str]) -> dict[str, str]:
    """Returns each column's variant."""
    variants = {column: names.plainly(chunk.headers[column]) for column in columns}
    seen: set[str] = set()
    for variant in variants.values():
        if variant in seen:
            raise bad_file(chunk.path, f"more than one column is named `{variant}`.")
        seen.add(variant)
    return variants


def _are_outcomes(texts: list[str]) -> bool:
    """Returns whether most of a column's first cells are numbers or empty. Bad ones are reported later."""
    top = texts[:20]
    return 2 * sum(cells.is_number(text) or text.lower() in cells.BLANKS for text in top) >= len(top)


def _counts_rows(texts: list[str]) -> bool:
    """Returns whether a column starts 0, 1, 2 or 1, 2, 3, and so on."""
    top = texts[:10]
    return len(top) > 3 and any(top == [str(start + at) for at in range(len(top))] for start in (0, 1))


def _without_totals(chunk: Chunk) -> Chunk:
    labels = {text for text in set(chunk.columns["0"]) if names.is_total(text)}
    return chunk.only([text not in labels for text in chunk.columns["0"]]) if labels else chunk


def _not_users(table: Table) -> Problem:
    return bad_file(
        table.path,
        "its rows have dates, so its numbers may be totals and not each user's outcome. Give a row for each "
        "variant and date, with its trials and successes; or delete the dates, if each cell is one user's.",
    )


def _refuse_a_total(last: Chunk, variants: dict[str, str], outcomes: Outcomes, rows: int) -> None:
    """Refuses a last row that sums the rest, which would turn rates into amounts."""
    for column, variant in variants.items():
        text = last.columns[column][-1]
        value = cells.number(text, ",", cells.decimal_mark([text])) if cells.is_number(text) else math.nan
        if rows < 4 or not math.isclose(2 * value, outcomes.variants[variant].total):
            return
    raise bad_file(last.path, f"row {last.rows[-1]} is the sum of the rows above it. Delete it.")


def _totals(chunk: Chunk, wanted: Wanted) -> Outcomes:
    """Reads a summary whose first column labels a row of trials and a row of successes."""
    positions = wanted.places(chunk.path, chunk.columns["0"])
    outcomes = Outcomes("column_per_variant", {})
    columns = [each for each in list(chunk.columns)[1:] if key(chunk.headers[each]) not in _ROW_LABELS]
    for column, variant in _variants(chunk, columns).items():
        texts = {name: [chunk.columns[column][position]] for name, position in positions.items()}
        # Each is read from its own row first, so that a bad cell is reported where it is.
        for position in positions.values():
            chunk.only([at == position for at in range(len(chunk.rows))]).numbers(column, cells.count)
        row = chunk.rows[positions["successes"]]
        turned = Chunk(chunk.path, chunk.separator, [row], texts, dict.fromkeys(texts, variant))
        (sample,) = by_variant.samples(turned, least_trials=1)
        outcomes.variants[variant] = sample
        outcomes.scale = outcomes.scale if sample.total.is_integer() else SHARES
    return outcomes
