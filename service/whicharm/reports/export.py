"""The history as CSV or JSON Lines, in constant memory."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache, partial
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import UNSET, Struct, UnsetType

from whicharm.history import contexts, progress, retired, trials
from whicharm.history.database import Connection, Database
from whicharm.history.rewards import occurrences_between, tallies_between
from whicharm.model.clock import to_datetime
from whicharm.model.experiment import Experiment
from whicharm.model.ids import Signer
from whicharm.model.metric import Metric, Tally
from whicharm.model.requests import Value
from whicharm.model.trial import Position, Trial, decode_allocation
from whicharm.model.validation import means
from whicharm.reports.retention import check_no_gap

Format = Literal["csv", "jsonl"]

_NUMBERS_A_PAGE = 50_000
_NO_REWARDS = Tally()
_VALUE = means(
    "What a matured trial was worth: capped, and the missing reward if it had none. Average this."
    " Under a `mean` it is null with no event, and `events` is its weight."
)
_OCCURRED = means("The latest `occurred_at` of its counted rewards, or else of its late ones.")
_EVENTS = means("Under a `mean`, how many events counted.")


class MetricRow(Struct, gc=False):
    reward: float | None
    rewarded_at: datetime | None
    late_reward: float | None
    matured: bool
    value: Annotated[float | None, _VALUE]
    occurred_at: Annotated[datetime | None, _OCCURRED]
    events: Annotated[int | UnsetType, _EVENTS] = UNSET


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
    value: Annotated[float | None, _VALUE]
    occurred_at: Annotated[datetime | None, _OCCURRED]
    events: Annotated[int | UnsetType, _EVENTS] = UNSET
    rival: Annotated[
        str | UnsetType | None, means("In a duel; `reward` is 1 if `variant` was preferred.")
    ] = UNSET
    allocation: Annotated[
        dict[str, float] | UnsetType, means("Each variant's probability at that draw; in `jsonl` only.")
    ] = UNSET
    metrics: Annotated[
        dict[str, MetricRow] | UnsetType,
        means(
            "Each further metric that covers the trial. In `csv`, these are columns such as `reward:NAME`."
        ),
    ] = UNSET
    context: Annotated[
        dict[str, Value] | UnsetType,
        means("The attributes that were sent; shown to admin keys only. In `csv`, columns `context:NAME`."),
    ] = UNSET


def export(
    database: Database,
    signer: Signer,
    experiment: Experiment,
    format: Format,
    user_ids: bool,
    through_ms: int,
) -> Iterator[bytes]:
    """Yields the trials up to `through_ms`, a page per transaction, so a slow reader blocks nothing."""
    further = experiment.metrics[1:]
    is_shown = {"user_id": user_ids, "events": experiment.metric.is_mean, "rival": experiment.is_duel}
    attributes = experiment.attributes if user_ids else ()
    columns = [name for name in Row.__struct_fields__[:-3] if is_shown.get(name, True)]
    fields = [name for name in MetricRow.__struct_fields__ if name != "events"]
    for metric in further:
        columns += [f"{field}:{metric.name}" for field in fields + ["events"] * metric.is_mean]
    before_context = len(columns)
    columns += [guard(f"context:{name}") for name in attributes]
    numbers = len(columns) if format == "csv" else len(columns) + len(experiment.variant_ids)
    limit = min(trials.PAGE_TRIALS, _NUMBERS_A_PAGE // numbers)
    if format == "csv":
        yield _lines([columns])
    with database.reading() as connection:
        names = retired.all_names(connection, experiment)
    after = trials.START
    while True:
        with database.reading() as connection:
            check_no_gap(connection, experiment, after)
            if not (page := trials.read_trials(connection, experiment, after, through_ms, limit)):
                return
            rows = list(_rows(connection, signer, experiment, names, page, user_ids, format == "jsonl"))
        after = page[-1].position
        if format == "csv":
            yield _lines(_cells(row, before_context, attributes) for row in rows)
        else:
            yield msgspec.json.Encoder().encode_lines(rows)


def _rows(
    connection: Connection,
    signer: Signer,
    experiment: Experiment,
    names: dict[int, str],
    page: list[Trial],
    user_ids: bool,
    with_allocations: bool,
) -> Iterator[Row]:
    state = progress.read(connection, experiment)
    period = page[0].decided_at_ms, page[-1].decided_at_ms
    by_metric = [
        _MetricPage(
            metric,
            tallies_between(connection, experiment, metric, *period),
            occurrences_between(connection, experiment, metric, *period),
            state.of(metric).matured_through_ms,
        )
        for metric in experiment.metrics
    ]
    with_context = contexts.between(connection, experiment, *period)
    attributes = experiment.attributes if user_ids else ()
    wanted = (trial.allocation_id for trial in page if with_allocations)
    shared = trials.stored_allocations(connection, experiment, wanted)
    by_name = cache(partial(_by_name, names))
    for trial in page:
        outcomes = {
            each.metric.name: each.row(trial)
            for each in by_metric
            if trial.decided_at_ms >= each.metric.since_ms
        }
        main = outcomes.pop(experiment.metric.name)
        row = Row(
            signer.decision_id(experiment.id, trial.assignment),
            to_datetime(trial.decided_at_ms),
            trial.user_id if user_ids else UNSET,
            names[trial.variant],
            trial.probability,
            main.reward,
            main.rewarded_at,
            main.late_reward,
            main.matured,
            experiment.strata[trial.stratum].segment,
            main.value,
            main.occurred_at,
            main.events,
            metrics=outcomes if len(by_metric) > 1 else UNSET,
        )
        if experiment.is_duel:
            rival = experiment.rival(trial.variant, trial.stratum)
            row.rival = None if rival is None else names[rival]
            row.value = None if row.reward is None else row.value  # an unanswered duel is no evidence
        own = with_context.get(trial.position)
        if with_allocations:
            row.allocation = by_name((own and own.probabilities) or shared[trial.allocation_id])
        if attributes:
            stored = msgspec.json.decode((own and own.context) or "{}")
            row.context = {name: stored[name] for name in attributes if name in stored}
        yield row


class _MetricPage(NamedTuple):
    """One metric's rewards, for a page of trials."""

    metric: Metric
    tallies: dict[Position, Tally]
    occurred_at_ms: dict[Position, int]
    matured_through_ms: int

    def row(self, trial: Trial) -> MetricRow:
        metric, tally = self.metric, self.tallies.get(trial.position, _NO_REWARDS)
        is_matured = trial.decided_at_ms <= self.matured_through_ms
        value = metric.value(tally) if is_matured else None
        rewarded_at, occurred_at = _time(tally.rewarded_at_ms), _time(self.occurred_at_ms.get(trial.position))
        row = MetricRow(tally.reward, rewarded_at, tally.late_reward, is_matured, value, occurred_at)
        if metric.is_mean:
            row.events = tally.counted_rewards
            row.reward = tally.reward and tally.reward / tally.counted_rewards
            row.late_reward = tally.late_reward and tally.late_reward / tally.late_rewards
            row.value = value if row.events else None
        return row


def _time(time_ms: int | None) -> datetime | None:
    return None if time_ms is None else to_datetime(time_ms)


def _by_name(names: dict[int, str], allocation: bytes) -> dict[str, float]:
    shares = decode_allocation(allocation)[: len(names)]
    offered = np.flatnonzero(~np.isnan(shares))
    return dict(zip(map(names.__getitem__, offered.tolist()), shares[offered].tolist(), strict=True))


def _cells(row: Row, before_context: int, attributes: tuple[str, ...]) -> list[object]:
    fields = msgspec.to_builtins(row)
    further, context = fields.pop("metrics", {}).values(), fields.pop("context", {})
    for name in fields.keys() & {"user_id", "variant", "segment", "rival"}:
        fields[name] = _cell(fields[name])
    cells: list[object] = []
    for outcome in (fields, *further):
        cells += (outcome | {"matured": _cell(outcome["matured"])}).values()
    # The metrics that do not cover a trial were added last.
    cells += [None] * (before_context - len(cells))
    return cells + [_cell(context.get(name)) for name in attributes]


def _cell(value: Value) -> Value:
    return (
        guard(value) if isinstance(value, str) else str(value).lower() if isinstance(value, bool) else value
    )


def _lines(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


# A cell can start at the text's start or, in a spreadsheet that splits on other separators, after one.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"']*[=+\-@＝＋－＠])""")


def guard(text: str) -> str:
    """Prevents CSV injection: puts an apostrophe wherever a spreadsheet would start a formula."""
    return _FORMULA.sub(r"\1'", text)
