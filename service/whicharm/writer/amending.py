"""Stores a changed definition, and updates what depends on it."""

from whicharm.history import experiments, sequential_tests
from whicharm.history.database import Connection
from whicharm.history.experiments import Author
from whicharm.model import amendments
from whicharm.model.definition import Definition
from whicharm.model.experiment import Experiment, new_token
from whicharm.reports.gain import estimate_gain
from whicharm.writer.jobs.recount import start_recount


def amend(
    connection: Connection, old: Experiment, definition: Definition, now_ms: int, author: Author
) -> None:
    """Stores the new definition, and starts any recount it needs. The caller holds the shard's lock."""
    recounts = amendments.needs_recount(old.definition, definition)
    since_ms = old.state_since_ms if definition.state == old.definition.state else now_ms
    new = Experiment(old.id, new_token() if recounts else old.generation, new_token(), definition, since_ms)
    experiments.replace(connection, old, new, now_ms, author)
    if recounts:
        start_recount(connection, new, old.metric, now_ms)
    # Whether a gain can be given depends on the policy and its floor.
    sequential_tests.write_gain(connection, new, estimate_gain(new, sequential_tests.read(connection, new)))
