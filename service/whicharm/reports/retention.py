"""What readers of single trials are told once some have been pruned."""

from datetime import datetime

from whicharm.history import progress
from whicharm.history.database import Connection
from whicharm.history.trials import end_of
from whicharm.model.clock import in_minutes, to_datetime, to_ms
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Position
from whicharm.problems import Problem


def trials_since(connection: Connection, experiment: Experiment) -> datetime | None:
    """Returns the time from which trials are stored, or None if none has been pruned."""
    since_ms = progress.read(connection, experiment).stored_since_ms
    return to_datetime(since_ms) if since_ms else None


def pruned_note(since: datetime) -> str:
    return f"The records up to {in_minutes(to_ms(since))} have been pruned."


def still_counted_note(since: datetime, experiment: Experiment) -> str:
    refits = ", but the model is refitted without them" if experiment.definition.features else ""
    return f"{pruned_note(since)} The figures still include them{refits}."


def check_no_gap(connection: Connection, experiment: Experiment, after: Position) -> None:
    """Fails an export that has come as far as `after`, if trials past there may have been pruned since."""
    if after < end_of(progress.read(connection, experiment).pruned_through_ms):
        raise Problem(409, "pruned", "Trials were pruned while they were being exported. Export them again.")
