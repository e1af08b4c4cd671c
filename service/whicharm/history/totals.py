"""Each variant's running totals."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from sqlalchemy import Connection, select

from whicharm.history import bulk
from whicharm.history.tables import totals
from whicharm.model.counts import Counts
from whicharm.model.experiment import Experiment
from whicharm.policies import Floats


class Increment(Struct):
    trials: int = 0
    rewarded: int = 0
    successes: float = 0.0
    squares: float = 0.0
    late: int = 0
    expired: int = 0


class Increments(defaultdict[tuple[int, int, int], Increment]):
    """What a transaction adds, by experiment id, segment and variant."""

    def __init__(self) -> None:
        super().__init__(Increment)

    def store(self, connection: Connection) -> None:
        bulk.insert_or_add(connection, totals, [(*key, *astuple(each)) for key, each in self.items()])


@dataclass(frozen=True)
class Totals:
    counts: Counts
    late: Floats
    expired: Floats


def read(connection: Connection, experiment: Experiment) -> Totals:
    arrays = np.zeros((len(Increment.__struct_fields__), *experiment.shape))
    for _, segment, variant, *values in connection.execute(
        select(totals).where(totals.c.experiment_id == experiment.id)
    ):
        arrays[:, segment, variant] = values
    return Totals(Counts(*arrays[:4]), *arrays[4:])
