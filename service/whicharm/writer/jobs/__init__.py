"""Background work on one experiment at a time. Each job takes a `Turn`, and `runner.py` lists them.

To add one, list it in `runner.JOBS`, and add its query to `_due_queries` in `history/jobs.py`. It must clear
what made it due. It holds the shard's lock, so it must be short and call nothing but Redis. If it reads
single trials, it must go on without pruned ones, and `_read_through_ms` in `prune.py` must say how far it is.
"""

from typing import NamedTuple

from whicharm.history import experiments
from whicharm.history.database import Connection
from whicharm.live.store import Store
from whicharm.model.experiment import Experiment


class Turn(NamedTuple):
    """What a job gets for one short step on one experiment. The transaction holds the shard's lock."""

    connection: Connection
    store: Store
    experiment_id: int
    complete_at_ms: int  # the history holds all of the shard's events before this time
    now_ms: int
    retain_ms: int | None = None  # for how long final trials are kept; None for good

    def read_experiment(self) -> Experiment:
        return experiments.get(self.connection, self.experiment_id)
