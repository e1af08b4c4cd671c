"""The list of learners. `Definition.learner` names the one that an experiment has."""

from whicharm.learners.context.learner import ContextLearner
from whicharm.learners.duel import DuelLearner
from whicharm.learners.learner import Learner
from whicharm.learners.rates.learner import RatesLearner
from whicharm.model.definition import LearnerName

LEARNERS: dict[LearnerName, type[Learner]] = {
    "rates": RatesLearner,
    "context": ContextLearner,
    "duel": DuelLearner,
}
