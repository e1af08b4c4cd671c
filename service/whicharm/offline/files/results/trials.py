"""A finished test's single trials, which are kept only for `analyze --by` and `--covariate`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from whicharm.learners.context.observations import Contexts
from whicharm.policies import Floats
from whicharm.stats.sums import Ints


class Trials(NamedTuple):
    variants: Ints  # positions among the test's variants
    totals: Floats  # each trial's outcome; under a mean for each event, the sum of its events
    events: Floats | None  # None except under such a mean
    attributes: list[str]
    contexts: Contexts  # the attributes' values, from each user's first row

    def values_of(self, attributes: Sequence[str]) -> Contexts:
        places, contexts = list(map(self.attributes.index, attributes)), self.contexts
        return Contexts(
            contexts.codes[places], contexts.numbers[places], [contexts.texts[at] for at in places]
        )

    @property
    def outcomes(self) -> Floats:
        """Under a mean for each event, the mean of each trial that has an event. Otherwise the totals."""
        if self.events is None:
            return self.totals
        return np.asarray(self.totals[self.events > 0] / self.events[self.events > 0])
