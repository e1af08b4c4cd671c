"""Takes retiring variants out of an experiment's rollups, in the transaction that changes its definition.

Rollups hold arrays by slot, and a retirement moves the later variants up. So each such rollup has a function
in `_RENUMBERED`. It takes the experiment as it was, and `kept`: the old slots that stay, in order. It stores
its arrays again with only those, as by `array[..., kept]`.
"""

from whicharm.history import cohorts, ledgers, progress, retired, sequential_tests, totals
from whicharm.history.database import Connection
from whicharm.model.definition import Definition
from whicharm.model.experiment import Experiment

_RENUMBERED = (totals.keep_slots, sequential_tests.keep_slots, ledgers.keep_slots, progress.keep_slots)


def retire(connection: Connection, old: Experiment, definition: Definition, now_ms: int) -> None:
    """Retires the variants that `definition` no longer has, if any. The caller holds the shard's lock."""
    if not (leaving := old.leaving(definition)):
        return
    retired.add(connection, old, leaving, now_ms)
    kept = [slot for slot, variant_id in enumerate(old.roster.ids) if variant_id not in leaving]
    cohorts.keep_slots(connection, old, kept, now_ms)
    for keep_slots in _RENUMBERED:
        keep_slots(connection, old, kept)
