"""Puts a new definition into the history, with all that follows from it."""

from sqlalchemy import Connection

from whicharm.history import experiments, ledgers, recount
from whicharm.history.experiments import Author
from whicharm.model import amendments
from whicharm.model.definition import Definition
from whicharm.model.experiment import Experiment, new_token


def revise(
    connection: Connection, old: Experiment, definition: Definition, now_ms: int, author: Author
) -> None:
    """The caller holds the shard's lock."""
    recounts = amendments.needs_recount(old.definition, definition)
    since_ms = old.state_since_ms if definition.state == old.definition.state else now_ms
    new = Experiment(old.id, new_token() if recounts else old.generation, new_token(), definition, since_ms)
    experiments.replace(connection, old, new, now_ms, author)
    if recounts:
        recount.start(connection, old, new, now_ms)
    ledgers.restate_gain(connection, new)
