"""How far the writer has come with each experiment."""

from collections.abc import Collection

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, astuple
from sqlalchemy import Connection, insert, select

from whicharm.history import bulk
from whicharm.history.tables import progress
from whicharm.model.experiment import Experiment
from whicharm.policies import Floats
from whicharm.problems import unknown_experiment


class Progress(Struct):
    experiment_id: int
    shard: int
    trials: int = 0
    duplicates: int = 0
    expected: bytes = b""
    matured: int = 0
    matured_through_ms: int = 0
    due_at_ms: int | None = None
    advise_after_ms: int = 1
    advise_at_ms: int | None = None
    recent_bytes: int = 0
    limited: int = 0

    def expectations(self, variants: int) -> Floats:
        """A row for each variant: the trials that the logged probabilities predict, and their variance."""
        sums = np.zeros(2 * variants)
        stored = np.frombuffer(self.expected, "<f8")
        sums[: len(stored)] = stored
        return sums.reshape(variants, 2)


def start(connection: Connection, experiment: Experiment) -> None:
    connection.execute(insert(progress), asdict(Progress(experiment.id, experiment.shard)))


def read(connection: Connection, experiment: Experiment) -> Progress:
    found = read_all(connection, [experiment.id])
    if not found:
        raise unknown_experiment(experiment.name)
    return found[experiment.id]


def read_all(connection: Connection, ids: Collection[int]) -> dict[int, Progress]:
    rows = connection.execute(select(progress).where(progress.c.experiment_id.in_(ids)))
    return {row[0]: Progress(*row) for row in rows.all()}


def write(connection: Connection, changed: Collection[Progress]) -> None:
    bulk.update_all(connection, progress, [astuple(each) for each in changed])
