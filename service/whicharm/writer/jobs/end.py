"""The job `end`: acts on an experiment's `ends_at`, `auto_conclude` and `archive_after_seconds`."""

from msgspec.structs import replace

from whicharm.history import experiments, jobs
from whicharm.history.changes import Author
from whicharm.reports.report import Results
from whicharm.writer.amending import amend
from whicharm.writer.jobs import Turn

_RECHECK_MS = 30_000


def end(turn: Turn) -> None:
    connection, experiment, now_ms = turn.connection, turn.read_experiment(), turn.complete_at_ms
    jobs.clear_request(connection, experiment, "end")
    definition, review_at_ms = experiment.definition, experiment.ending_at_ms
    results = Results(connection, experiment, now_ms)
    is_time = review_at_ms is not None and review_at_ms <= now_ms

    def change(reason: str, **fields: str) -> None:
        amend(connection, experiment, replace(definition, **fields), now_ms, Author(reason=reason))

    if is_time and definition.state == "concluded":
        return change("`archive_after_seconds` passed since it ended.", state="archived")
    if is_time:
        winner, why = results.shipping.conclusion()
        return change(f"`ends_at`: {why}.", state="concluded", winner=winner)
    if definition.auto_conclude and definition.state == "running" and results.main.winners.named.any():
        if (advice := results.recommendation()).action == "ship" and advice.variant:
            reason = "`auto_conclude`: this variant was proven best."
            return change(reason, state="concluded", winner=advice.variant)
        # Whatever holds the winner back, such as a failed check, can pass without a new checkpoint.
        review_at_ms = min(now_ms + _RECHECK_MS, review_at_ms or now_ms + _RECHECK_MS)
    return experiments.schedule_review(connection, experiment, review_at_ms)
