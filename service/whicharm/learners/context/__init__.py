"""Which variant suits whom: a hierarchical logistic regression in which idle features fade out."""

from whicharm.learners.context.describing import Finding, Group
from whicharm.learners.context.learning import MAX_TRIALS, fit, next_fit
from whicharm.learners.context.model import Model
from whicharm.learners.context.observations import Contexts, Observations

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
