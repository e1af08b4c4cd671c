"""Converts between variants' ids and their slots in the statistics' arrays.

A variant's *id* is its place in the definition. It never changes, so decision ids, Redis and the rows in SQL
hold it. Its *slot* is its place in the arrays of learners, inference, reports and rollups.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from whicharm.model.definition import Variant
from whicharm.policies import Floats


class Roster:
    """The variants that have a slot. Its lists and arrays are in the order of the slots."""

    def __init__(self, variants: Sequence[Variant], ids: Iterable[int], control: int = 0) -> None:
        """`control` is the id of the variant that acts as the control."""
        self.ids = list(ids)
        self._id_array = np.array(self.ids)  # indexes several times as fast as the list
        self.slot_of = {variant_id: slot for slot, variant_id in enumerate(self.ids)}
        self.variants = [variants[variant_id] for variant_id in self.ids]
        self.names = [variant.name for variant in self.variants]
        self.enabled = np.array([variant.enabled for variant in self.variants])
        self.control = self.slot_of[control]
        self.id_count = len(variants)

    def __len__(self) -> int:
        return len(self.ids)

    def by_slot(self, by_id: Floats) -> Floats:
        """Converts an array whose last axis is indexed by variant id to one indexed by slot."""
        return by_id[..., self._id_array]

    def by_id(self, by_slot: Floats) -> Floats:
        """Undoes `by_slot`. A variant that has no slot gets NaN."""
        values = np.full((*by_slot.shape[:-1], self.id_count), np.nan)
        values[..., self._id_array] = by_slot
        return values
