"""The history as CSV or JSON Lines, in constant memory."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import cache, partial
from itertools import repeat
from operator import attrgetter
from typing import Annotated, Any, Literal, NamedTuple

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
from whicharm.model.trial import TrialColumns, offered_shares
from whicharm.model.validation import means
from whicharm.reports import csv_cells
from whicharm.reports.retention import check_no_gap

Format = Literal["csv", "jsonl"]

PAGE_CELLS = 60_000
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
    reward: Annotated[float | None, means("Null unless it counted. Uncapped; of several, their sum or mean.")]
    rewarded_at: Annotated[datetime | None, means("When the last reward came.")]
    late_reward: Annotated[float | None, means("One that came after the window, and did not count.")]
    matured: Annotated[bool, means("Whether the outcome is final.")]
    segment: str | None
    value: Annotated[float | None, _VALUE]
    occurred_at: Annotated[datetime | None, _OCCURRED]
    events: Annotated[int | UnsetType, _EVENTS] = UNSET
    rival: Annotated[
        str | UnsetType | None,
        means("In a duel; `reward` is 1 if `variant` won, 0 if this did, and 0.5 for a tie."),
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
    after_ms: int,
    through_ms: int,
) -> Iterator[bytes]:
    """Yields the trials between two times, a page per transaction, so a slow reader blocks nothing."""
    with database.reading() as connection:
        names = retired.all_names(connection, experiment)
    exporter = _Exporter(signer, experiment, names, user_ids)
    header = exporter.header()
    if format == "csv":
        yield csv_cells.lines([[",".join(csv_cells.texts(header))]])
    limit = PAGE_CELLS // (len(header) + (format == "jsonl") * len(experiment.variants))
    after = trials.end_of(after_ms)
    while True:
        with database.reading() as connection:
            check_no_gap(connection, experiment, after)
            if not (drawn := trials.read_columns(connection, experiment, after, through_ms, limit)):
                return
            page = exporter.read(connection, drawn, with_allocations=format == "jsonl")
        # An old allocation can list far more variants than there are now.
        limit = PAGE_CELLS // (len(header) + max(map(len, page.allocations), default=0) // 8)
        if len(drawn.nonce) > 2 * limit:
            continue
        after = drawn.decided_at_ms[-1], drawn.nonce[-1]
        chunk = exporter.csv(page) if format == "csv" else exporter.jsonl(page)
        del drawn, page  # or a slow reader would hold them too
        yield chunk


class _Outcomes(NamedTuple):
    """One metric's outcomes for a page. The trials with no reward share theirs, which is written once."""

    rows: list[MetricRow]
    places: list[int]  # each trial's in `rows`
    uncovered: int  # how many of the first trials came before the metric was added

    def by_trial(self) -> list[MetricRow]:
        return list(map(self.rows.__getitem__, self.places))

    def cells(self, fields: Sequence[str]) -> list[str]:
        """Returns these neighbouring fields of each trial, joined as CSV."""
        columns = (_CELLS[field](list(map(attrgetter(field), self.rows))) for field in fields)
        cells = list(map(list(map(",".join, zip(*columns, strict=True))).__getitem__, self.places))
        cells[: self.uncovered] = ["," * (len(fields) - 1)] * self.uncovered
        return cells


class _Page(NamedTuple):
    drawn: TrialColumns
    outcomes: list[_Outcomes]  # by the metric's position
    contexts: list[dict[str, Value]]  # empty unless attributes are shown
    allocations: list[bytes]  # encoded; empty unless they were asked for


class _Exporter(NamedTuple):
    signer: Signer
    experiment: Experiment
    names: dict[int, str]  # of every variant that there has been, by id
    user_ids: bool

    @property
    def attributes(self) -> tuple[str, ...]:
        return self.experiment.attributes if self.user_ids else ()

    def header(self) -> list[str]:
        experiment = self.experiment
        shown = {"user_id": self.user_ids, "events": experiment.metric.is_mean, "rival": experiment.is_duel}
        return [
            *(name for name in Row.__struct_fields__[:-3] if shown.get(name, True)),
            *(f"{field}:{metric.name}" for metric in experiment.metrics[1:] for field in _fields(metric)),
            *(f"context:{name}" for name in self.attributes),
        ]

    def read(self, connection: Connection, drawn: TrialColumns, with_allocations: bool) -> _Page:
        experiment, attributes = self.experiment, self.attributes
        state = progress.read(connection, experiment)
        outcomes = [
            _outcomes(connection, experiment, metric, drawn, state.of(metric).matured_through_ms)
            for metric in experiment.metrics
        ]
        page = _Page(drawn, outcomes, [], [])
        if not (attributes or with_allocations):
            return page
        period = drawn.decided_at_ms[0], drawn.decided_at_ms[-1]
        stored = contexts.between(connection, experiment, *period, with_values=bool(attributes))
        own = list(map(stored.get, drawn.positions()))
        if attributes:
            page.contexts.extend(msgspec.json.decode((each and each.context) or "{}") for each in own)
        if with_allocations:
            shared = trials.stored_allocations(connection, experiment, drawn.allocation_id)
            pairs = zip(own, drawn.allocation_id, strict=True)
            page.allocations.extend((each and each.probabilities) or shared[key] for each, key in pairs)
        return page

    def csv(self, page: _Page) -> bytes:
        experiment, drawn, (main, *further) = self.experiment, page.drawn, page.outcomes
        fields = _fields(experiment.metric)
        after_segment = fields.index("value")
        columns = [
            self._decision_ids(drawn),
            csv_cells.times(_datetimes(drawn.decided_at_ms)),
            *([csv_cells.texts(drawn.user_id)] if self.user_ids else []),
            csv_cells.labels(drawn.variant, self.names.__getitem__),
            csv_cells.numbers(drawn.probability),
            main.cells(fields[:after_segment]),
            csv_cells.labels(drawn.stratum, lambda stratum: experiment.strata[stratum].segment),
            main.cells(fields[after_segment:]),
            *([csv_cells.texts(self._rivals(drawn))] if experiment.is_duel else []),
            *(
                own.cells(_fields(metric))
                for metric, own in zip(experiment.metrics[1:], further, strict=True)
            ),
            *(csv_cells.values([each.get(name) for each in page.contexts]) for name in self.attributes),
        ]
        return csv_cells.lines(columns)

    def jsonl(self, page: _Page) -> bytes:
        experiment, drawn, attributes = self.experiment, page.drawn, self.attributes
        segments = [stratum.segment for stratum in experiment.strata]
        main = page.outcomes[0].by_trial()
        columns: dict[str, Any] = {
            "decision_id": self._decision_ids(drawn),
            "decided_at": _datetimes(drawn.decided_at_ms),
            "user_id": drawn.user_id if self.user_ids else repeat(UNSET),
            "variant": map(self.names.__getitem__, drawn.variant),
            "probability": drawn.probability,
            "segment": map(segments.__getitem__, drawn.stratum),
            **{field: map(attrgetter(field), main) for field in MetricRow.__struct_fields__},
            "rival": self._rivals(drawn) if experiment.is_duel else repeat(UNSET),
            "allocation": map(cache(partial(_by_name, self.names)), page.allocations),
        }
        rows = list(map(Row, *(columns[field] for field in Row.__struct_fields__[:-2])))
        further = [
            (metric.name, own.by_trial(), own.uncovered)
            for metric, own in zip(experiment.metrics[1:], page.outcomes[1:], strict=True)
        ]
        for place, row in enumerate(rows if further else ()):
            row.metrics = {name: own[place] for name, own, uncovered in further if place >= uncovered}
        for row, stored in zip(rows, page.contexts, strict=False):
            row.context = {name: stored[name] for name in attributes if name in stored}
        return msgspec.json.Encoder().encode_lines(rows)

    def _decision_ids(self, drawn: TrialColumns) -> list[str]:
        return self.signer.decision_ids(self.experiment.id, drawn.encoded_for_ids())

    def _rivals(self, drawn: TrialColumns) -> list[str | None]:
        rivals = map(self.experiment.rival, drawn.variant, drawn.stratum)
        return [None if rival is None else self.names[rival] for rival in rivals]


_CELLS: dict[str, Callable[[list[Any]], list[str]]] = {
    **dict.fromkeys(("reward", "late_reward", "value", "events"), csv_cells.numbers),
    **dict.fromkeys(("rewarded_at", "occurred_at"), csv_cells.times),
    "matured": csv_cells.truths,
}


def _fields(metric: Metric) -> list[str]:
    return [name for name in MetricRow.__struct_fields__ if name != "events" or metric.is_mean]


def _outcomes(
    connection: Connection,
    experiment: Experiment,
    metric: Metric,
    drawn: TrialColumns,
    matured_through_ms: int,
) -> _Outcomes:
    times_ms = drawn.decided_at_ms
    tallies = tallies_between(connection, experiment, metric, times_ms[0], times_ms[-1])
    occurred = occurrences_between(connection, experiment, metric, times_ms[0], times_ms[-1])
    outcome = partial(_outcome, metric, experiment.is_duel)
    rows = [outcome(Tally(), None, is_matured) for is_matured in (True, False)]
    matured = bisect_right(times_ms, matured_through_ms)
    unrewarded = [0] * matured + [1] * (len(times_ms) - matured)
    rewarded = {position: place for place, position in enumerate(tallies, len(rows))}
    rows += [outcome(own, occurred.get(at), at[0] <= matured_through_ms) for at, own in tallies.items()]
    places = list(map(rewarded.get, drawn.positions(), unrewarded))
    return _Outcomes(rows, places, bisect_left(times_ms, metric.since_ms))


def _outcome(
    metric: Metric, is_duel: bool, tally: Tally, occurred_at_ms: int | None, is_matured: bool
) -> MetricRow:
    # An unanswered duel is no evidence, nor is a mean's trial with no event.
    has_value = is_matured and (tally.reward is not None or not (is_duel or metric.is_mean))
    value = metric.value(tally) if has_value else None
    rewarded_at, occurred_at = _time(tally.rewarded_at_ms), _time(occurred_at_ms)
    row = MetricRow(tally.reward, rewarded_at, tally.late_reward, is_matured, value, occurred_at)
    if metric.is_mean:
        row.events = tally.counted_rewards
        row.reward = tally.reward and tally.reward / tally.counted_rewards
        row.late_reward = tally.late_reward and tally.late_reward / tally.late_rewards
    return row


def _time(time_ms: int | None) -> datetime | None:
    return None if time_ms is None else to_datetime(time_ms)


def _datetimes(times_ms: Sequence[int]) -> list[datetime]:
    """Returns `to_datetime` of each time, several times faster."""
    return list(map(to_datetime(0).__add__, np.array(times_ms, np.int64).view("timedelta64[ms]").tolist()))


def _by_name(names: dict[int, str], allocation: bytes) -> dict[str, float]:
    return {names[variant]: share for variant, share in offered_shares(allocation) if variant in names}
