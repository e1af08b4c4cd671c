"""The fitted context model, which the writer publishes, workers allocate by, and the report describes."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct, msgpack
from msgspec.structs import replace

from whicharm.learners.context import deciding, describing
from whicharm.learners.context.encoding import Encoder
from whicharm.learners.context.priors import Priors
from whicharm.model.requests import Value
from whicharm.policies import Bools, Floats, Proposal
from whicharm.stats.sums import Packed

# The caps in `encoding` keep a model of 50 variants and 32 features under this.
MAX_BYTES = 2_100_000
# Rows are scored in blocks of about this many numbers, which bounds the memory.
_BLOCK_CELLS = 200_000


class Model(Struct, frozen=True, dict=True):
    """The fitted regression. Its weights and covariances have an extra row, for a variant added later.

    It allocates on the scale of its fit, and gives rates as excess, so a new extreme upsets neither.
    """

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
        """Each variant's predicted mean excess, had every trial in the fit got that variant: (K,)."""
        rates: Floats = self.packed_rates.unpack()[0]
        return rates

    @property
    def rate_variances(self) -> Floats:
        variances: Floats = self.packed_rates.unpack()[1]
        return variances

    def keeping(self, slots: list[int]) -> "Model":
        """Returns the model of only the variants in those slots."""
        rows = [*slots, self.variants]
        return replace(
            self,
            packed_weights=Packed.of(self.weights[rows]),
            packed_covariances=Packed.of(self.packed_covariances.unpack()[rows]),
            packed_rates=Packed.of(self.packed_rates.unpack()[:, slots]),
        )

    def findings(
        self, features: Sequence[str], variants: Sequence[str], among: Sequence[int] | None = None
    ) -> list[describing.Finding]:
        """Returns which features change the winner, and how, comparing the slots in `among`, or all."""
        among = list(range(self.variants) if among is None else among)
        names = [variants[slot] for slot in among]
        weights, covariances = self.weights[among], self._covariances[among]
        return describing.findings(features, names, self.encoder, weights, covariances, self.priors.chances)

    def joint_groups(
        self, pair: tuple[int, int], variants: Sequence[str], among: list[int]
    ) -> list[describing.JointGroup]:
        """Returns which of the slots in `among` suits whom, by the two features at these places."""
        names = [variants[slot] for slot in among]
        return describing.joint_groups(
            pair, names, self.encoder, self.weights[among], self._covariances[among]
        )

    def likeliest_loss(
        self,
        features: Sequence[str],
        variants: Sequence[str],
        variant: int,
        rivals: Sequence[int],
        margin: float,
    ) -> describing.Loss | None:
        """Returns who is most likely to be worse off under the slot `variant` than under one of `rivals`."""
        among = [variant, *rivals]
        names, weights, covariances = (
            [variants[slot] for slot in among],
            self.weights[among],
            self._covariances[among],
        )
        return describing.likeliest_loss(
            features, names, self.encoder, weights, covariances, self.priors.chances, margin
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

    def propose(self, contexts: Sequence[Sequence[Value]], offered: Bools) -> Proposal:
        """Returns the weights and floors, (visitors, K), of the variants on offer to each visitor."""
        rows, count = offered.shape
        step = max(1, _BLOCK_CELLS // (count * max(count, self.encoder.width)))
        if rows > step:
            blocks = (slice(start, start + step) for start in range(0, rows, step))
            return Proposal(*np.concatenate([self.propose(contexts[at], offered[at]) for at in blocks], 1))
        known = slice(count) if count <= self.variants else np.minimum(np.arange(count), self.variants)
        columns = self.encoder.encode(contexts)
        means = columns @ self.weights[known].T
        variances = np.einsum("kri,ri->rk", columns @ self._covariances[known], columns)
        return Proposal(
            deciding.weights(means, np.maximum(variances, 1e-12), offered, self.rarer),
            deciding.floors(means, offered, self.weight + 1, self.deviation),
        )
