"""An experiment's report, from its rollups alone."""

from datetime import datetime

import numpy as np
from msgspec import Struct
from sqlalchemy import Connection

from whicharm.analysis import health
from whicharm.analysis.cohorts import EXCESS
from whicharm.analysis.ledger import Ledger
from whicharm.analysis.shifts import shifts
from whicharm.history import advice, gain, ledgers, progress, records, totals
from whicharm.history.delays import Delay, delay
from whicharm.history.gain import Gain
from whicharm.history.variants import SegmentReport, VariantReport, breakdown
from whicharm.history.verdict import Verdict, leading, verdict
from whicharm.model.allocator import Allocator
from whicharm.model.clock import to_datetime
from whicharm.model.definition import State
from whicharm.model.experiment import Experiment
from whicharm.policies import Floats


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
    sure = allocator.shifts
    leaders = [variants[leading(experiment, ledger, allocator.sums, each)].name for each in (None, sure)]
    checks = [*_health(experiment, stored, done), health.comparable_rates(*leaders)]
    if experiment.definition.public or done.limited:
        checks.append(health.rate_limit(done.limited, done.trials))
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
        verdict=_verdict(connection, experiment, ledger, stored, allocator.sums, sure, done),
        gain=gain.of(experiment, ledger),
        health=checks,
    )


def at_a_glance(
    connection: Connection, experiment: Experiment, now_ms: int, *, last: bool = False
) -> tuple[int, Verdict]:
    """The trials and the verdict, for less than a report costs.

    A `last` look cannot wait for windows to close, so its leader goes by unjudged trials too.
    """
    stored, done = totals.read(connection, experiment), progress.read(connection, experiment)
    given = advice.of(connection, experiment, now_ms, advice.cohorts_of(connection, experiment, done, now_ms))
    ledger = ledgers.read(connection, experiment)
    sums, sure = given.sums(experiment, stored.counts, now_ms), given.sure_shifts(experiment)
    if last and experiment.half_life_ms is None:
        sure = shifts(ledgers.preview(connection, experiment, now_ms)).sure
    return done.trials, _verdict(connection, experiment, ledger, stored, sums, sure, done)


def _verdict(
    connection: Connection,
    experiment: Experiment,
    ledger: Ledger,
    stored: totals.Totals,
    sums: Floats,
    sure: Floats | None,
    done: progress.Progress,
) -> Verdict:
    found = verdict(experiment, ledger, sums, sure, done.matured, records.first_time(connection, experiment))
    if found.winner is not None and _may_only_be_quickest(experiment, ledger, stored, found.winner):
        found.winner, found.message = (
            None,
            (
                f"“{found.winner}” has beaten the others within the window, but more of their rewards come"
                " late, which may be all the difference. Widen `window_seconds` to count those."
            ),
        )
    return found


def _may_only_be_quickest(experiment: Experiment, ledger: Ledger, stored: totals.Totals, winner: str) -> bool:
    """Whether a rival's late rewards, beyond the winner's own, would close half of the gap."""
    place, counts = experiment.positions[winner], stored.counts
    worth = counts.sums(experiment.missing)[EXCESS].sum() / max(counts.rewarded.sum(), 1)
    late = worth * stored.late.sum(0) / np.maximum(ledger.trials, 1)
    closes = late - late[place] > ledger.differences(slice(place, place + 1))[0][0] / 2
    return bool((closes & experiment.enabled & ledger.pairs.beats[place]).any())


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
