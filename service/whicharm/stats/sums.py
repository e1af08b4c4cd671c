"""The sums that all the statistics start from, and how arrays of them are stored."""

from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct, msgpack
from numpy.typing import NDArray

from whicharm.policies import Floats

Ints = NDArray[np.intp]


class Sums(NamedTuple):
    """The sufficient statistics of rewards x. The last axis of each array is the variant.

    x is a trial's excess (see `Metric.excess`), so a trial with no reward adds 0. `Scale.sums` rescales it.
    """

    trials: Floats
    total: Floats  # Σx
    squares: Floats  # Σx²

    @classmethod
    def by_variant(cls, variants: NDArray[np.integer], rewards: Floats, count: int) -> Self:
        """Returns the sums for `count` variants, given each trial's variant and reward."""
        return cls(*(np.bincount(variants, rewards**power, count).astype(float) for power in range(3)))

    def residuals(self, centre: Floats) -> tuple[Floats, Floats]:
        """Returns Σ(x − centre) and Σ(x − centre)²."""
        first = self.total - centre * self.trials
        return first, np.maximum(self.squares - centre * (self.total + first), 0)


def dispersion(sums: Sums) -> Floats:
    """Returns the rewards' variance divided by that of 0-or-1 rewards with the same mean. It is at most 1."""
    trials, successes, squares = sums
    explained = successes**2 / np.maximum(trials, 1e-9)
    most = successes - explained
    share = np.divide(squares - explained, most, out=np.ones(np.shape(most)), where=most > 1e-12)
    return np.clip(share, 1e-6, 1)


class Counts(NamedTuple):
    """The running counts that Redis and SQL both keep. Each array is (segments, K).

    x is a trial's excess (see `Metric.excess`). Under a mean for each event, x is the sum of the excesses of
    the trial's events, and e is their number. Under any other metric, the sums of e stay 0.
    """

    trials: Floats
    rewarded: Floats  # trials with a counted reward
    total: Floats  # Σx
    squares: Floats  # Σx²
    events: Floats  # Σe
    products: Floats  # Σex
    event_squares: Floats  # Σe²

    @property
    def sums(self) -> Sums:
        return Sums(self.trials, self.total, self.squares)

    def independent_events(self) -> tuple[Sums, Floats]:
        """Allows for the events of one trial being alike, by regrouping each variant's into equal batches.

        Returns the sums of the batches' means, and the events in a batch, each (..., 1, K). As independent
        trials, the batches have the events' mean R, and give it its true variance, Σ(x − Re)² / (Σe)².
        """
        own = Counts(*(each.sum(-2, keepdims=True) for each in self))
        events = np.maximum(own.events, 1e-9)
        mean, size = own.total / events, np.maximum(own.event_squares / events, 1)
        residuals = np.maximum(own.squares - mean * (2 * own.products - mean * own.event_squares), 0)
        return Sums(own.events / size, own.total / size, (residuals / size + mean * own.total) / size), size


class Extremes(NamedTuple):
    """The lowest and the highest excess that a metric has had, over all variants and segments.

    It is a trial's, and 0 is always included. Under a mean for each event it is an event's, and the lowest
    is above the highest until there is one. In a simulation each is an array over the runs.
    """

    lowest: Floats | float
    highest: Floats | float


class Packed(Struct, array_like=True, frozen=True):
    """An array as it is stored. It can be read back after the experiment has gained variants or segments."""

    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: Floats | tuple[Floats, ...]) -> Self:
        """Packs an array, or a tuple of arrays stacked along a new first axis."""
        stacked = np.asarray(array, "<f8")
        return cls(stacked.shape, stacked.tobytes())

    def to_bytes(self) -> bytes:
        return msgpack.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return msgpack.decode(data, type=cls)

    def unpack(self, *shape: int) -> Floats:
        """Returns the array, with its last axes cut or padded with zeros to `shape`."""
        stored = np.frombuffer(self.data, "<f8").reshape(self.shape)
        array = np.zeros(self.shape[: len(self.shape) - len(shape)] + shape)
        common = tuple(slice(min(sizes)) for sizes in zip(array.shape, stored.shape, strict=True))
        array[common] = stored[common]
        return array
