"""An experiment's report, from its rollups alone."""

from datetime import datetime

from msgspec import Struct
from sqlalchemy import Connection

from whicharm.analysis import health
from whicharm.history import advice, gain, ledgers, progress, records, totals
from whicharm.history.gain import Gain
from whicharm.history.variants import VariantReport, variants
from whicharm.history.verdict import Verdict, verdict
from whicharm.model import counts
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
    verdict: Verdict
    gain: Gain
    health: list[health.Check]


def report(connection: Connection, experiment: Experiment, now_ms: int) -> Report:
    stored, done = totals.read(connection, experiment), progress.read(connection, experiment)
    ledger, evidence = ledgers.read(connection, experiment), counts.evidence(experiment, stored.counts)
    return Report(
        experiment=experiment.name,
        state=experiment.definition.state,
        simulated=experiment.definition.simulated,
        as_of=to_datetime(now_ms),
        trials=done.trials,
        late_rewards=int(stored.late.sum()),
        variants=variants(experiment, stored, advice.of(connection, experiment)),
        verdict=verdict(
            experiment, ledger, evidence, done.matured, records.first_time(connection, experiment)
        ),
        gain=gain.of(experiment, ledger),
        health=_health(experiment, stored, done),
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
