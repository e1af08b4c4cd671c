"""The job `end`: concludes or archives an experiment by its own rules, once, under the shard's lock."""

from msgspec.structs import replace

from whicharm.history import experiments
from whicharm.history.experiments import Author
from whicharm.reports.report import Results
from whicharm.reports.verdict import proven
from whicharm.writer.amending import amend
from whicharm.writer.jobs.turn import Turn

# `ends_at` ships an unproven leader only if it is at least this likely to beat the control.
_LEAST_CHANCE = 0.75
_RECHECK_MS = 30_000


def end(turn: Turn) -> None:
    connection, experiment, now_ms = turn.connection, turn.read_experiment(), turn.complete_at_ms
    definition, review_at_ms = experiment.definition, experiment.ending_at_ms
    results, is_time = (
        Results(connection, experiment, now_ms),
        review_at_ms is not None and review_at_ms <= now_ms,
    )

    def change(reason: str, **fields: str) -> None:
        amend(connection, experiment, replace(definition, **fields), now_ms, Author(reason=reason))

    if is_time and definition.state == "concluded":
        return change("`archive_after_seconds` passed since it was concluded.", state="archived")
    if is_time:
        winner, why = _choice_at_the_end(results)
        return change(f"`ends_at`: {why}.", state="concluded", winner=winner)
    if definition.auto_conclude and definition.state == "running" and proven(results.main).named.any():
        if (advice := results.recommendation()).action == "ship" and advice.variant:
            return change(
                "`auto_conclude`: the verdict named this winner.", state="concluded", winner=advice.variant
            )
        # What holds it back, such as a failed check, can pass without a new checkpoint.
        review_at_ms = min(now_ms + _RECHECK_MS, review_at_ms or now_ms + _RECHECK_MS)
    return experiments.schedule_review(connection, experiment, review_at_ms)


def _choice_at_the_end(results: Results) -> tuple[str, str]:
    """Returns the variant to conclude on, and why."""
    verdict, main, experiment = results.verdict(), results.main, results.main.experiment
    control = experiment.definition.variants[experiment.control].name
    if verdict.winner is not None:
        return verdict.winner, "the verdict named this winner"
    if verdict.leader is None:
        return control, "no variant led, so the control stays"
    if verdict.leader != control and main.chance_of_beating(experiment.control) < _LEAST_CHANCE:
        return control, "no variant was likely enough to beat the control, so the control stays"
    return verdict.leader, "this variant led, with no verdict"
