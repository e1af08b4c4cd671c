"""A fitted model: what the writer publishes, the workers decide by, and the report describes."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct, msgpack

from whicharm.learners.context import deciding, describing
from whicharm.learners.context.encoding import Encoder
from whicharm.learners.context.priors import Priors
from whicharm.model.requests import Value
from whicharm.policies import Bools, Floats
from whicharm.stats.sums import Packed

# The caps in `encoding` keep a model of 50 variants and 32 features under this.
MAX_BYTES = 2_100_000
# Rows are scored in blocks of about this many numbers, which bounds the memory.
_BLOCK_CELLS = 200_000


class Model(Struct, frozen=True, dict=True):
    """Weights and covariances have one more row than there are variants, for a variant that is untried."""

    trials: int  # all that had been made when it was fitted
    encoder: Encoder
    encoded_at: int  # the trials when the encoder was learned
    priors: Priors
    packed_weights: Packed  # (K + 1, columns), at the latest base rate
    packed_covariances: Packed  # the upper triangles of (K + 1, columns, columns)
    packed_rates: Packed  # (2, K)
    period_starts: list[int]  # in trials
    period_effects: list[float]  # on the log odds
    weight: float  # the trials that it rests on, weighted for delay and half-life
    rarer: float  # their count of the rarer outcome, as 0-or-1 trials
    deviation: float  # of one reward

    def to_bytes(self) -> bytes:
        return msgpack.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Model":
        return msgpack.decode(data, type=cls)

    @property
    def variants(self) -> int:
        return self.packed_weights.shape[0] - 1

    @property
    def rates(self) -> Floats:
        """Each variant's mean reward, had it been given to all of the rows: (K,)."""
        rates: Floats = self.packed_rates.unpack()[0]
        return rates

    @property
    def rate_variances(self) -> Floats:
        variances: Floats = self.packed_rates.unpack()[1]
        return variances

    def findings(self, among: Sequence[int] | None = None) -> list[describing.Finding]:
        """Returns what each feature does to the choice among these variants, or among all."""
        among = list(range(self.variants) if among is None else among)
        return describing.findings(
            self.encoder, among, self.weights[among], self._covariances[among], self.priors.chances
        )

    @cached_property
    def weights(self) -> Floats:
        return self.packed_weights.unpack()

    @cached_property
    def _covariances(self) -> Floats:
        width = self.encoder.width
        covariances, (rows, columns) = np.empty((self.variants + 1, width, width)), np.triu_indices(width)
        covariances[:, rows, columns] = covariances[:, columns, rows] = self.packed_covariances.unpack()
        return covariances

    def allocate(
        self, contexts: Sequence[Sequence[Value]], offered: Bools, minimum: Floats | float
    ) -> Floats:
        """Returns each context's probabilities, (rows, K), with NaN where a variant is not on offer.

        `minimum` raises the floor, and is at most one over the number on offer.
        """
        rows, count = offered.shape
        step = max(1, _BLOCK_CELLS // (count * max(count, self.encoder.width)))
        if rows > step:
            minimum = np.broadcast_to(minimum, offered.shape)
            blocks = (slice(start, start + step) for start in range(0, rows, step))
            return np.concatenate([self.allocate(contexts[at], offered[at], minimum[at]) for at in blocks])
        known = slice(count) if count <= self.variants else np.minimum(np.arange(count), self.variants)
        columns = self.encoder.encode(contexts)
        variances = np.einsum("kri,ri->rk", columns @ self._covariances[known], columns)
        return deciding.allocation(
            columns @ self.weights[known].T,
            np.maximum(variances, 1e-12),
            offered,
            minimum,
            self.weight + 1,
            self.rarer + 1,
            self.deviation,
        )
