"""Numbers the sets of variants that trials were offered, since each may go to other kinds of visitor."""

from collections.abc import Mapping

import numpy as np

from whicharm.policies import Bools, Floats

MAX_OFFERS = 32
# Each offer has its own sums for every segment and variant, so a wide experiment has room for fewer.
_MAX_CELLS = 4000


class Offers:
    def __init__(self, shape: tuple[int, ...], text: str = "") -> None:
        """`shape` is (segments, K), and `text` is what `to_text` gave."""
        self._room = max(1, min(_MAX_CELLS // (shape[0] * shape[1]), MAX_OFFERS))
        self._known = [int(word, 16) for word in text.split()]  # a bit for each variant

    def __len__(self) -> int:
        return len(self._known)

    def number(self, offered: Bools) -> int:
        """Returns the offer's number. Once there is no room for a new one, it counts as the most similar."""
        bits = int.from_bytes(np.packbits(offered, bitorder="little").tobytes(), "little")
        if bits not in self._known and len(self) < self._room:
            self._known.append(bits)
        if bits in self._known:
            return self._known.index(bits)
        return min(range(len(self)), key=lambda number: (self._known[number] ^ bits).bit_count())

    def numbers(self, allocations: Mapping[int, Floats]) -> dict[int, int]:
        """Returns the number of each allocation's offer, by the allocation's id."""
        return {key: self.number(~np.isnan(allocation)) for key, allocation in allocations.items()}

    def to_text(self) -> str:
        return " ".join(f"{bits:x}" for bits in self._known)
