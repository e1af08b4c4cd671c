"""Stores a changed definition, and updates what depends on it."""

from msgspec.structs import replace

from whicharm.history import (
    breakdowns,
    experiments,
    jobs,
    ledgers,
    predictions,
    progress,
    sequential_tests,
    totals,
)
from whicharm.history.changes import Author
from whicharm.history.database import Connection
from whicharm.history.trials import last_time
from whicharm.model.definition import Definition
from whicharm.model.experiment import Experiment, new_token
from whicharm.model.metric import Metric
from whicharm.reports.gain import estimate_gain
from whicharm.writer.jobs.recount import start_recount
from whicharm.writer.notices import notify_of_change, notify_of_state, request_announcement
from whicharm.writer.retiring import retire


def amend(
    connection: Connection, old: Experiment, definition: Definition, now_ms: int, author: Author
) -> None:
    """Stores the new definition, and starts any recount it needs. The caller holds the shard's lock."""
    since_ms = old.state_since_ms if definition.state == old.definition.state else now_ms
    metrics_since_ms = _metrics_since_ms(connection, old, definition, now_ms)
    rest = definition, since_ms, metrics_since_ms, old.retired_after(definition), old.has_one_age
    new = Experiment(old.id, old.generation, new_token(), *rest)
    if not all(map(Metric.counts_like, old.metrics, new.metrics)):
        new = Experiment(old.id, new_token(), new_token(), *rest)
    state = progress.read(connection, old)
    if state.pruned_through_ms and any(map(sequential_tests.has_one_age, (old, new))):
        # A test starts over when its ages change, which it no longer can.
        if not sequential_tests.has_one_age(old):
            sequential_tests.keep_final_age(connection, old)
        old, new = replace(old, has_one_age=True), replace(new, has_one_age=True)
    retire(connection, old, definition, now_ms)
    experiments.replace(connection, old, new, now_ms, author)
    if new.generation != old.generation:
        start_recount(connection, old, new, now_ms)
    # Whether a gain can be given depends on the policy and its floor.
    ledger, _ = ledgers.read(connection, new)
    ledgers.write_gain(connection, new, estimate_gain(new, ledger, totals.read(connection, new).extremes))
    for before, metric in zip(old.metrics, new.metrics, strict=False):
        (_rejudge_test if state.has_pruned(metric) else _restart_test)(connection, new, before, metric)
    predictions.drop_models_if_changed(connection, old, new, now_ms)
    breakdowns.clear_if_changed(connection, old, new, state.has_pruned(new.metric))
    jobs.request(connection, new, "compare")
    if new.guardrails:
        jobs.request(connection, new, "guard")
    if definition.auto_conclude:
        jobs.request(connection, new, "end")  # since the verdict may name a winner already
    if definition.state != old.definition.state:
        notify_of_state(connection, old, new, now_ms, author.reason)
    else:
        notify_of_change(connection, old, new, now_ms, author.reason)
    request_announcement(connection, new)


def _restart_test(connection: Connection, experiment: Experiment, old: Metric, new: Metric) -> None:
    """Makes a changed metric's sequential test start over. Narrowing changes no reward, so proofs stand."""
    if new.outwaits(old) or new.low < old.low or new.high > old.high:
        sequential_tests.clear(connection, experiment, new)
    elif not new.counts_like(old):
        sequential_tests.write_time(connection, experiment, new, 0)


def _rejudge_test(connection: Connection, experiment: Experiment, old: Metric, new: Metric) -> None:
    """Proves anew under a wider range. The sums stand: `admin/recounts.py` lets no outcome change."""
    if new.low < old.low or new.high > old.high:
        standing = sequential_tests.read_standing(connection, experiment, new)
        extremes = totals.read(connection, experiment, new).extremes
        test = sequential_tests.read(connection, experiment, new, extremes, standing)
        test.judge_anew()
        sequential_tests.write(connection, experiment, new, test, standing.compared_at_ms)


def _metrics_since_ms(
    connection: Connection, old: Experiment, definition: Definition, now_ms: int
) -> tuple[int, ...]:
    """Returns each further metric's start time. A newly added metric starts after every stored trial."""
    if not (added := len(definition.metrics) - len(old.metrics_since_ms)):
        return old.metrics_since_ms
    start_ms = max(now_ms, last_time(connection, old) + 1, *old.metrics_since_ms)
    return old.metrics_since_ms + (start_ms,) * added
