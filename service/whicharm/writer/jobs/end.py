"""The job `end`: concludes or archives an experiment by its own rules, once, under the shard's lock."""

from msgspec.structs import replace

from whicharm.history import experiments
from whicharm.history.database import Connection
from whicharm.history.experiments import Author
from whicharm.model.definition import Definition
from whicharm.model.experiment import Experiment
from whicharm.reports.report import Results
from whicharm.writer.amending import amend
from whicharm.writer.jobs.turn import Turn


def end(turn: Turn) -> None:
    connection, experiment = turn.connection, turn.read_experiment()
    if ending := _ending(connection, experiment, turn.complete_at_ms):
        amend(connection, experiment, ending[0], turn.complete_at_ms, Author(reason=ending[1]))
    else:
        experiments.schedule_review(connection, experiment, experiment.ending_at_ms)


def _ending(connection: Connection, experiment: Experiment, now_ms: int) -> tuple[Definition, str] | None:
    """Returns the definition that ends the experiment, and why, if the time for it has come."""
    definition = experiment.definition
    is_time = experiment.ending_at_ms is not None and experiment.ending_at_ms <= now_ms
    if is_time and definition.state == "concluded":
        return replace(definition, state="archived"), "`archive_after_seconds` passed since it was concluded."
    if not is_time and not (definition.auto_conclude and definition.state == "running"):
        return None
    verdict = Results(connection, experiment, now_ms).verdict()
    if verdict.winner is not None:
        winner, why = verdict.winner, "the verdict named this winner"
    elif not is_time:
        return None
    elif verdict.leader is not None:
        winner, why = verdict.leader, "this variant led, with no verdict"
    else:
        winner, why = definition.variants[experiment.control].name, "no variant led, so the control stays"
    trigger = "ends_at" if is_time else "auto_conclude"
    return replace(definition, state="concluded", winner=winner), f"`{trigger}`: {why}."
