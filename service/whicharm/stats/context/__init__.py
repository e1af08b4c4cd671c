"""Which variant suits whom: a hierarchical logistic regression in which idle features fade out."""

from whicharm.stats.context.describing import Finding, Group
from whicharm.stats.context.encoding import MAX_FEATURES, MAX_VARIANTS
from whicharm.stats.context.learning import MAX_TRIALS, fit, next_fit
from whicharm.stats.context.model import Model
from whicharm.stats.context.observations import Contexts, Observations, Value

__all__ = [
    "MAX_FEATURES",
    "MAX_TRIALS",
    "MAX_VARIANTS",
    "Contexts",
    "Finding",
    "Group",
    "Model",
    "Observations",
    "Value",
    "fit",
    "next_fit",
]
