"""The inputs to an allocation that only the history can give."""

import numpy as np
from sqlalchemy import Connection

from whicharm.history import ledgers
from whicharm.model.counts import Advice
from whicharm.model.experiment import Experiment


def of(connection: Connection, experiment: Experiment) -> Advice:
    if experiment.definition.goal != "decide":
        return Advice()
    return Advice(np.flatnonzero(ledgers.read(connection, experiment).beaten(experiment.enabled)).tolist())
