"""Concludes and archives experiments by their own rules. The shard's lock makes each happen once."""

from msgspec.structs import replace
from sqlalchemy import Connection, update

from whicharm.history import report, revisions, tables
from whicharm.history.experiments import Author
from whicharm.model.definition import Definition
from whicharm.model.experiment import Experiment


def review(connection: Connection, experiment: Experiment, now_ms: int) -> None:
    if ending := _ending(connection, experiment, now_ms):
        revisions.revise(connection, experiment, ending[0], now_ms, Author(reason=ending[1]))
    else:
        review_at(connection, experiment, experiment.ending_at_ms)


def review_at(connection: Connection, experiment: Experiment, at_ms: int | None) -> None:
    own = update(tables.experiments).where(tables.experiments.c.id == experiment.id)
    connection.execute(own.values(review_at_ms=at_ms))


def _ending(connection: Connection, experiment: Experiment, now_ms: int) -> tuple[Definition, str] | None:
    definition = experiment.definition
    is_time = experiment.ending_at_ms is not None and experiment.ending_at_ms <= now_ms
    if is_time and definition.state == "concluded":
        return replace(definition, state="archived"), "`archive_after_seconds` passed since it was concluded."
    if not is_time and not (definition.auto_conclude and definition.state == "running"):
        return None
    verdict = report.at_a_glance(connection, experiment, now_ms, last=is_time)[1]
    if verdict.winner is not None:
        winner, why = verdict.winner, "the verdict named this winner"
    elif not is_time:
        return None
    elif verdict.leader is not None:
        winner, why = verdict.leader, "this variant led, with no verdict"
    else:
        winner, why = definition.variants[experiment.control].name, "no variant led, so the control stays"
    return replace(
        definition, state="concluded", winner=winner
    ), f"`{'ends_at' if is_time else 'auto_conclude'}`: {why}."
