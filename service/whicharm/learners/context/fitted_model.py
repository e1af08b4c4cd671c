"""A context model as the writer stores and publishes it."""

from collections.abc import Sequence

from msgspec import Struct

from whicharm.learners.context.mistakes import Mistake
from whicharm.learners.context.model import Model
from whicharm.model.experiment import Experiment


class FittedModel(Struct, frozen=True):
    features: tuple[str, ...]
    encoded: bytes
    erasures: int  # how many contexts had been erased before its trials were read
    mistakes: dict[str, Mistake] = {}  # by feature
    variants: Sequence[int] = ()  # the id in each of the model's slots; may be empty if the two are equal

    def model_for(self, experiment: Experiment) -> Model | None:
        """Decodes the model, without the variants that have retired since its fit.

        Returns None if the experiment has other features, or is older than the variants that it knows.
        """
        if self.features != experiment.definition.features:
            return None
        model, roster = Model.from_bytes(self.encoded), experiment.roster
        ids = self.variants or range(model.variants)
        kept = [slot for slot, variant in enumerate(ids) if variant in roster.slot_of]
        if not kept or ids[-1] >= roster.id_count or [ids[slot] for slot in kept] != roster.ids[: len(kept)]:
            return None
        return model if len(kept) == len(ids) else model.keeping(kept)
