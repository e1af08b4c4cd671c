"""An experiment's report, from its rollups alone."""

from datetime import datetime

from msgspec import Struct
from sqlalchemy import Connection

from whicharm.analysis import health
from whicharm.history import advice, gain, ledgers, progress, records, totals
from whicharm.history.delays import Delay, delay
from whicharm.history.gain import Gain
from whicharm.history.variants import SegmentReport, VariantReport, breakdown
from whicharm.history.verdict import Verdict, verdict
from whicharm.model.allocator import Allocator
from whicharm.model.clock import to_datetime
from whicharm.model.definition import State
from whicharm.model.experiment import Experiment


class Report(Struct):
    experiment: str
    state: State
    simulated: bool
    as_of: datetime
    trials: int
    late_rewards: int
    variants: list[VariantReport]
    segments: list[SegmentReport]
    delay: Delay
    verdict: Verdict
    gain: Gain
    health: list[health.Check]


def report(connection: Connection, experiment: Experiment, now_ms: int) -> Report:
    stored, done = totals.read(connection, experiment), progress.read(connection, experiment)
    ledger, cohorts = (
        ledgers.read(connection, experiment),
        advice.cohorts_of(connection, experiment, done, now_ms),
    )
    allocator = Allocator(
        experiment, stored.counts, advice.of(connection, experiment, now_ms, cohorts), now_ms
    )
    variants, segments = breakdown(experiment, stored, allocator)
    checks = _health(experiment, stored, done)
    found = verdict(
        experiment, ledger, allocator.sums, done.matured, records.first_time(connection, experiment)
    )
    if found.winner is not None and not checks[1].ok:
        found.message += (
            " Many rewards came too late to count, so it may only be the quickest: widen the window."
        )
    return Report(
        experiment=experiment.name,
        state=experiment.definition.state,
        simulated=experiment.definition.simulated,
        as_of=to_datetime(now_ms),
        trials=done.trials,
        late_rewards=int(stored.late.sum()),
        variants=variants,
        segments=segments,
        delay=delay(experiment, cohorts, now_ms),
        verdict=found,
        gain=gain.of(experiment, ledger),
        health=checks,
    )


def standing(connection: Connection, experiment: Experiment, now_ms: int) -> tuple[int, Verdict]:
    """The trials and the verdict, for less than a report costs."""
    done, ledger = progress.read(connection, experiment), ledgers.read(connection, experiment)
    sums = advice.of(connection, experiment, now_ms).sums(
        experiment, totals.read(connection, experiment).counts, now_ms
    )
    return done.trials, verdict(
        experiment, ledger, sums, done.matured, records.first_time(connection, experiment)
    )


def _health(experiment: Experiment, stored: totals.Totals, done: progress.Progress) -> list[health.Check]:
    names, late, counted = (
        list(experiment.positions),
        int(stored.late.sum()),
        int(stored.counts.rewarded.sum()),
    )
    return [
        health.allocation_match(names, stored.counts.trials.sum(0), *done.expectations(len(names)).T),
        health.late_rewards(late, counted),
        health.duplicate_rewards(done.duplicates, counted),
        health.no_rewards(late + counted, done.trials, done.matured),
    ]
