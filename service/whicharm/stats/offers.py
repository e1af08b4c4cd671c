"""Gives a number to each of an experiment's offers: the sets of variants that requests could get.

Each offer has a base rate of its own, since different offers may go to different kinds of visitor.
"""

from collections.abc import Mapping

import numpy as np

from whicharm.model.roster import Roster
from whicharm.model.trial import decode_allocations
from whicharm.policies import Bools

MAX_OFFERS = 32
# Each offer has its own sums for every stratum and variant, so a wide experiment has room for fewer.
_MAX_CELLS = 4000


class Offers:
    def __init__(self, shape: tuple[int, ...], text: str = "") -> None:
        """Restores the known offers from what `to_text` gave. `shape` is (strata, slots)."""
        self._room = max(1, min(_MAX_CELLS // (shape[0] * shape[1]), MAX_OFFERS))
        self._known = [int(word, 16) for word in text.split()]  # a bit for each slot

    def __len__(self) -> int:
        return len(self._known)

    def number(self, offered: Bools) -> int:
        """Returns the number of the offer `offered`, a mask by slot, and registers the offer if it is new.

        Once there is no room, a new offer gets the number of the most similar known offer.
        """
        bits = int.from_bytes(np.packbits(offered, bitorder="little").tobytes(), "little")
        if bits not in self._known and len(self) < self._room:
            self._known.append(bits)
        if bits in self._known:
            return self._known.index(bits)
        return min(range(len(self)), key=lambda number: (self._known[number] ^ bits).bit_count())

    def numbers(self, allocations: Mapping[int, bytes], roster: Roster) -> dict[int, int]:
        """Returns each stored allocation's offer number, by allocation id. Registers any new offers."""
        by_slot = decode_allocations(list(allocations.values()), roster)[0][:, : len(roster)]
        return {key: self.number(~np.isnan(row)) for key, row in zip(allocations, by_slot, strict=True)}

    def keep(self, slots: list[int]) -> list[int]:
        """Drops every variant but those in `slots`, and returns each known offer's new number.

        Offers that differed only in the dropped variants become one, which makes room for new offers.
        """
        left = [sum((bits >> old & 1) << new for new, old in enumerate(slots)) for bits in self._known]
        self._known = list(dict.fromkeys(filter(None, left)))
        return [self._known.index(bits) if bits else 0 for bits in left]

    def to_text(self) -> str:
        return " ".join(f"{bits:x}" for bits in self._known)
