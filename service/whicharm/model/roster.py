"""Converts between variants' ids and their slots in the statistics' arrays.

A variant's *id* counts the variants that were added before it. It never changes, so decision ids, Redis and
the rows in SQL hold it. Its *slot* is its place in the definition, and in the arrays of learners, inference,
reports and rollups. A retired variant has no slot, and those after it move up.
"""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from whicharm.model.definition import Variant

# An id takes two bytes, which SQL reads as signed. In a duel it also takes one byte, from 1, as a stratum.
MAX_IDS, MAX_DUEL_IDS = 2**15, 255
NO_SLOT = -1

_RETIRED = np.dtype([("id", "<u2"), ("name_hash", "<u8")])


class Roster:
    """The variants that are not retired. Its lists and arrays are in the order of the slots."""

    def __init__(self, variants: Mapping[int, Variant], control: int, id_count: int) -> None:
        """`variants` is by id. `control` is the id of the one that acts as the control."""
        self.ids = list(variants)
        self.id_array = np.array(self.ids)  # indexes several times as fast as the list
        self.slot_of = {variant_id: slot for slot, variant_id in enumerate(self.ids)}
        self.variants = list(variants.values())
        self.names = [variant.name for variant in self.variants]
        self.enabled = np.array([variant.enabled for variant in self.variants])
        self.control = self.slot_of[control]
        self.id_count = id_count
        self._slots = np.full(id_count, NO_SLOT, np.int16)
        self._slots[self.id_array] = np.arange(len(self.ids))

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def titles(self) -> list[str]:
        """What people call each variant: its label, unless that is missing or ambiguous, or its name."""
        uses = Counter(word for each in self.variants for word in {each.name, each.label})
        return [each.label if each.label and uses[each.label] == 1 else each.name for each in self.variants]

    def title_of(self, name: str) -> str:
        """The name itself serves for one that has retired."""
        return self.titles[self.names.index(name)] if name in self.names else name

    def slots(self, ids: ArrayLike) -> NDArray[np.intp]:
        """Returns each id's slot, which is `NO_SLOT` if its variant is retired."""
        return self._slots[np.asarray(ids, np.intp)].astype(np.intp)


class RetiredNames:
    """The id of each retired variant and a hash of its name, which is all that a decision needs of it."""

    def __init__(self, encoded: bytes) -> None:
        self._encoded = encoded
        self._records = np.frombuffer(encoded, _RETIRED)

    def __len__(self) -> int:
        return len(self._records)

    def __contains__(self, name: str) -> bool:
        return self.id_of(name) is not None

    def id_of(self, name: str) -> int | None:
        ids = self._records["id"][self._records["name_hash"] == _hash(name)]
        return int(ids[0]) if len(ids) else None

    def other_ids(self, count: int) -> Sequence[int]:
        """Returns, in order, the first `count` ids that are not retired."""
        if not self:
            return range(count)
        is_live = np.ones(count + len(self), bool)
        is_live[self._records["id"]] = False
        ids: list[int] = np.flatnonzero(is_live).tolist()
        return ids

    def encoded_with(self, names: Mapping[int, str]) -> bytes:
        """Returns the encoded form, with more variants, which are given by id."""
        added = [(variant_id, _hash(name)) for variant_id, name in names.items()]
        return self._encoded + np.array(added, _RETIRED).tobytes()


def _hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2s(name.encode(), digest_size=8).digest())
