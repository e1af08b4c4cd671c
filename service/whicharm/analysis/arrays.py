"""Arrays that are stored while an experiment gains variants and segments."""

from typing import Self

import numpy as np
from msgspec import Struct, msgpack

from whicharm.policies import Floats


class Packed(Struct, array_like=True, frozen=True):
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: Floats) -> Self:
        return cls(array.shape, array.astype("<f8").tobytes())

    def to_bytes(self) -> bytes:
        return msgpack.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return msgpack.decode(data, type=cls)

    def unpack(self, *shape: int) -> Floats:
        """With its last axes cut or padded with zeros to `shape`."""
        stored = np.frombuffer(self.data, "<f8").reshape(self.shape)
        array = np.zeros(self.shape[: len(self.shape) - len(shape)] + shape)
        common = tuple(slice(min(sizes)) for sizes in zip(array.shape, stored.shape, strict=True))
        array[common] = stored[common]
        return array
