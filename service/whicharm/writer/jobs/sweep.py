"""The job `sweep`: deletes deferred decisions that expired unexposed, with their user ids and contexts.

It deletes them only in Redis. SQL follows when it stores Redis's event, so a concurrent exposure and the
deletion happen in the same order in both stores. Redis knows nothing of a decision with no user, so its
context is deleted directly, once the history is complete past its window.
"""

from whicharm.history import contexts, progress, visitors
from whicharm.live.gateway import drop_deferred
from whicharm.writer.jobs import Turn

_DECISIONS_AT_ONCE = 10_000
# Under steady traffic a decision is always about to expire, so the job waits this long between runs.
_PAUSE_MS = 5000


def sweep(turn: Turn) -> None:
    connection, experiment, now_ms = turn.connection, turn.read_experiment(), turn.now_ms
    state, open_ms = progress.read(connection, experiment), experiment.metric.closing_ms
    closed_ms = turn.complete_at_ms - open_ms
    expired = visitors.oldest_deferred(connection, experiment, closed_ms, _DECISIONS_AT_ONCE)
    is_dropped = drop_deferred(turn.store, experiment, now_ms, expired)
    if (first_ms := visitors.first_deferred_time(connection, experiment)) is None:
        state.sweep_at_ms = None
    elif is_dropped and len(expired) == _DECISIONS_AT_ONCE:
        state.sweep_at_ms = now_ms + 1  # as soon as SQL has stored this deletion
    else:
        state.sweep_at_ms = max(first_ms + open_ms, now_ms + _PAUSE_MS)
    unheld_ms = contexts.sweep_unheld(connection, experiment, closed_ms, _DECISIONS_AT_ONCE)
    if unheld_ms is not None:
        pause_ms = 1 if unheld_ms <= closed_ms else _PAUSE_MS
        state.schedule_sweep(max(unheld_ms + open_ms, now_ms + pause_ms))
    progress.write(connection, state)
