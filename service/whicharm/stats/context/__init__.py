"""Which variant suits whom: a hierarchical logistic regression in which idle features fade out."""

from whicharm.stats.context.describing import Finding, Group
from whicharm.stats.context.learning import MAX_TRIALS, fit, next_fit
from whicharm.stats.context.model import Model
from whicharm.stats.context.observations import Contexts, Observations

__all__ = [
    "MAX_TRIALS",
    "Contexts",
    "Finding",
    "Group",
    "Model",
    "Observations",
    "fit",
    "next_fit",
]
