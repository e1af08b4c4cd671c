"""The history as CSV or JSON Lines, in constant memory."""

import csv
import io
import math
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from whicharm.history import progress, records
from whicharm.history.database import Database
from whicharm.history.records import Record
from whicharm.model.clock import to_datetime
from whicharm.model.experiment import Experiment
from whicharm.model.ids import TRIAL, Signer
from whicharm.policies import Floats

Format = Literal["csv", "jsonl"]

_NUMBERS_A_PAGE = 50_000


class Row(Struct, gc=False):
    decision_id: str
    decided_at: datetime
    user_id: str | UnsetType | None
    variant: str
    probability: float
    reward: float | None
    rewarded_at: datetime | None
    late_reward: float | None
    matured: bool
    segment: str | None
    allocation: dict[str, float] | UnsetType = UNSET


def export(
    database: Database,
    signer: Signer,
    experiment: Experiment,
    format: Format,
    user_ids: bool,
    through_ms: int,
) -> Iterator[bytes]:
    """Each page is its own transaction, so a slow reader holds nothing up."""
    names = [variant.name for variant in experiment.definition.variants]
    columns = [name for name in Row.__struct_fields__[:-1] if user_ids or name != "user_id"]
    limit = (
        records.PAGE_TRIALS if format == "csv" else min(records.PAGE_TRIALS, _NUMBERS_A_PAGE // len(names))
    )
    if format == "csv":
        yield ",".join(columns).encode() + b"\r\n"
    after = records.START
    while True:
        with database.reading() as connection:
            matured_ms = progress.read(connection, experiment).matured_through_ms
            page = records.page(connection, experiment, after, through_ms, limit)
            allocations = records.allocations_of(connection, experiment, page) if format == "jsonl" else {}
        if not page:
            return
        after = page[-1].position
        rows = [_row(signer, experiment, record, matured_ms, user_ids) for record in page]
        if format == "csv":
            yield _csv(rows)
        else:
            named = {key: _by_name(names, allocation) for key, allocation in allocations.items()}
            for row, record in zip(rows, page, strict=True):
                row.allocation = named[record.allocation_id]
            yield msgspec.json.Encoder().encode_lines(rows)


def _row(signer: Signer, experiment: Experiment, record: Record, matured_ms: int, user_ids: bool) -> Row:
    return Row(
        signer.decision_id(experiment.id, record.assignment[: TRIAL.size]),
        to_datetime(record.decided_at_ms),
        record.user_id if user_ids else UNSET,
        experiment.definition.variants[record.variant].name,
        record.probability,
        record.reward,
        None if record.rewarded_at_ms is None else to_datetime(record.rewarded_at_ms),
        record.late_reward,
        record.decided_at_ms <= matured_ms,
        experiment.definition.segments[record.segment - 1] if record.segment else None,
    )


def _by_name(names: list[str], allocation: Floats) -> dict[str, float]:
    return {
        name: share for name, share in zip(names, allocation.tolist(), strict=False) if not math.isnan(share)
    }


def _csv(rows: list[Row]) -> bytes:
    for row in rows:
        row.variant, row.segment = guard(row.variant), row.segment and guard(row.segment)
        if isinstance(row.user_id, str):
            row.user_id = guard(row.user_id)
    text = io.StringIO()
    csv.writer(text).writerows(
        (fields | {"matured": "true" if fields["matured"] else "false"}).values()
        for fields in msgspec.to_builtins(rows)
    )
    return text.getvalue().encode()


# A cell can start at the text's start or, in a spreadsheet that splits on other separators, after one.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"']*[=+\-@＝＋－＠])""")


def guard(text: str) -> str:
    """Puts an apostrophe where a spreadsheet would start a formula."""
    return _FORMULA.sub(r"\1'", text)
