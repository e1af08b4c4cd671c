"""A context model as the writer stores and publishes it."""

from msgspec import Struct

from whicharm.learners.context.mistakes import Mistake
from whicharm.learners.context.model import Model
from whicharm.model.experiment import Experiment


class FittedModel(Struct, frozen=True):
    features: tuple[str, ...]
    encoded: bytes
    erasures: int  # how many contexts had been erased before its trials were read
    mistakes: dict[str, Mistake] = {}  # by feature

    def model_for(self, experiment: Experiment) -> Model | None:
        """Decodes the model. Returns None if the experiment now has other features, or fewer variants."""
        if self.features != experiment.definition.features:
            return None
        model = Model.from_bytes(self.encoded)
        return model if model.variants <= len(experiment.roster) else None
