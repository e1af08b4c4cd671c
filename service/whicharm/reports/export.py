"""The history as CSV or JSON Lines, in constant memory."""

import csv
import io
import math
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from whicharm.history import progress, trials
from whicharm.history.database import Database
from whicharm.model.clock import to_datetime
from whicharm.model.experiment import Experiment
from whicharm.model.ids import Signer
from whicharm.model.metric import Tally
from whicharm.model.trial import TRIAL, Trial
from whicharm.model.validation import means
from whicharm.policies import Floats

Format = Literal["csv", "jsonl"]

_NUMBERS_A_PAGE = 50_000


class Row(Struct, gc=False):
    decision_id: str
    decided_at: datetime
    user_id: Annotated[str | UnsetType | None, means("Shown to admin keys only.")]
    variant: str
    probability: float
    reward: Annotated[float | None, means("Null unless it counted.")]
    rewarded_at: datetime | None
    late_reward: float | None
    matured: Annotated[bool, means("Whether the outcome is final.")]
    segment: str | None
    allocation: Annotated[
        dict[str, float] | UnsetType, means("Each variant's probability at that draw; in `jsonl` only.")
    ] = UNSET


def export(
    database: Database,
    signer: Signer,
    experiment: Experiment,
    format: Format,
    user_ids: bool,
    through_ms: int,
) -> Iterator[bytes]:
    """Yields the trials a page at a time, each in its own transaction, so a slow reader blocks nothing."""
    names = [variant.name for variant in experiment.definition.variants]
    columns = [name for name in Row.__struct_fields__[:-1] if user_ids or name != "user_id"]
    limit = trials.PAGE_TRIALS if format == "csv" else min(trials.PAGE_TRIALS, _NUMBERS_A_PAGE // len(names))
    if format == "csv":
        yield ",".join(columns).encode() + b"\r\n"
    after = trials.START
    while True:
        with database.reading() as connection:
            matured_ms = progress.read(connection, experiment).matured_through_ms
            page = trials.read_outcomes(connection, experiment, after, through_ms, limit)
            drawn = [trial for trial, _ in page]
            allocations = trials.allocations_of(connection, experiment, drawn) if format == "jsonl" else {}
        if not page:
            return
        after = drawn[-1].position
        rows = [_row(signer, experiment, *outcome, matured_ms, user_ids) for outcome in page]
        if format == "csv":
            yield _csv(rows)
        else:
            named = {key: _by_name(names, allocation) for key, allocation in allocations.items()}
            for row, trial in zip(rows, drawn, strict=True):
                row.allocation = named[trial.allocation_id]
            yield msgspec.json.Encoder().encode_lines(rows)


def _row(
    signer: Signer, experiment: Experiment, trial: Trial, tally: Tally, matured_ms: int, user_ids: bool
) -> Row:
    return Row(
        signer.decision_id(experiment.id, trial.assignment[: TRIAL.size]),
        to_datetime(trial.decided_at_ms),
        trial.user_id if user_ids else UNSET,
        experiment.definition.variants[trial.variant].name,
        trial.probability,
        tally.reward,
        None if tally.rewarded_at_ms is None else to_datetime(tally.rewarded_at_ms),
        tally.late_reward,
        trial.decided_at_ms <= matured_ms,
        experiment.definition.segments[trial.segment - 1] if trial.segment else None,
    )


def _by_name(names: list[str], allocation: Floats) -> dict[str, float]:
    shares = zip(names, allocation.tolist(), strict=False)
    return {name: share for name, share in shares if not math.isnan(share)}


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
