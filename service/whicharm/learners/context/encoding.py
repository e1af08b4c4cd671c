"""Turns contexts into the regression's columns.

A feature's value falls in a category, called a level: missing, one common text, any other text, or one range
of numbers. `Feature.table` then maps the level to the values of the feature's columns.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from math import isqrt

import numpy as np
from msgspec import Struct

from whicharm.learners.context.observations import MISSING, NUMBER, Contexts, text_of
from whicharm.model.requests import Value
from whicharm.policies import Floats
from whicharm.stats.sums import Ints

# A feature's levels are MISSING, OTHER, its common texts, and then its ranges of numbers.
OTHER = 1
FIRST_TEXT = 2

# A value needs this many trials, and this share of all, to get a column. So an id gets none.
MIN_TRIALS = 5
MIN_SHARE = 0.005
QUANTILES = 48
COSINES = 4

# The caps below are made for experiments up to this size.
MAX_FEATURE_COLUMNS = 24
MAX_COLUMNS = 160
# Variants times columns squared, which sets the model's size.
MAX_COVARIANCES = 450_000
# Variants times one feature's columns. Learning its prior costs the cube of this.
MAX_FEATURE_WEIGHTS = 500


class Feature(Struct, array_like=True, frozen=True, dict=True):
    """How one feature is encoded."""

    texts: list[bytes]  # as bytes, since a text may hold half of a surrogate pair
    edges: list[float]  # where each range of numbers starts, from the second on
    shares: list[float]  # of the trials, by level
    cosines: int
    marks_missing: bool

    @classmethod
    def learn(cls, contexts: Contexts, at: int, width: int) -> "Feature":
        """Learns how to encode the feature at index `at` of the contexts, in at most `width` columns."""
        counts = np.bincount(contexts.codes[at], minlength=FIRST_TEXT)
        common = np.flatnonzero(counts >= max(MIN_TRIALS, MIN_SHARE * len(contexts)))
        codes: list[int] = []
        edges, cosines = [], 0
        for code in common[np.argsort(-counts[common], kind="stable")].tolist():
            room = width - len(codes) - cosines
            if code == NUMBER and room:
                edges = _edges(contexts.numbers[at][contexts.codes[at] == NUMBER])
                cosines = min(COSINES, len(edges), room)
            elif room and counts[code] < len(contexts):
                codes.append(code)
        known = list(contexts.texts[at])
        texts = [known[code - FIRST_TEXT].encode(errors="surrogatepass") for code in codes if code != MISSING]
        levels = cls(texts, edges, [], cosines, False).levels(contexts, at)
        shares = np.bincount(levels, minlength=FIRST_TEXT + len(texts) + len(edges) + 1) / max(len(levels), 1)
        return cls(texts, edges, shares.tolist(), cosines, MISSING in codes)

    @property
    def width(self) -> int:
        return len(self.texts) + self.marks_missing + self.cosines

    @cached_property
    def first_range(self) -> int:
        return FIRST_TEXT + len(self.texts)

    @cached_property
    def text_levels(self) -> dict[str, int]:
        return {text.decode(errors="surrogatepass"): at for at, text in enumerate(self.texts, FIRST_TEXT)}

    @cached_property
    def table(self) -> Floats:
        """The values of the feature's columns at each level, (columns, levels), centred on their means."""
        shares = np.array(self.shares)
        levels, ranges = np.eye(len(shares)), shares[self.first_range :]
        ranks = (ranges.cumsum() - ranges / 2) / max(ranges.sum(), 1e-300)
        orders = np.arange(1, self.cosines + 1)[:, None]
        waves = np.cos(np.pi * orders * ranks) / orders @ levels[self.first_range :]
        missing = levels[: int(self.marks_missing)] * (0.5 if self.cosines else 1.0)
        table = np.vstack([levels[FIRST_TEXT : self.first_range], missing, waves])
        centred: Floats = table - (table @ shares)[:, None]
        return centred

    def level(self, value: Value) -> int:
        if value is None:
            return MISSING
        if isinstance(value, (str, bool)):
            return self.text_levels.get(text_of(value), OTHER)
        return self.first_range + bisect_right(self.edges, value)

    def levels(self, contexts: Contexts, at: int) -> Ints:
        """Returns the level of every context's value of the feature at position `at`."""
        texts = contexts.texts[at]
        by_code = np.full(FIRST_TEXT + len(texts), OTHER)
        by_code[[MISSING, NUMBER]] = MISSING, self.first_range
        for text, level in self.text_levels.items():
            if text in texts:
                by_code[texts[text]] = level
        levels: Ints = by_code[contexts.codes[at]]
        if self.edges:
            # NaN is past no edge. With so few edges, counting beats a binary search.
            numbers = np.ascontiguousarray(contexts.numbers[at])
            levels += (numbers >= np.array(self.edges)[:, None]).view(np.uint8).sum(0, np.uint8)
        return levels


def _edges(numbers: Floats) -> list[float]:
    """Returns boundaries that cut the numbers into ranges of about equal counts.

    A number that is very common gets a range to itself.
    """
    ordered = np.sort(numbers)
    quantiles = ordered[np.arange(QUANTILES) * len(ordered) // QUANTILES]
    past_ties = np.searchsorted(ordered, quantiles[1:][quantiles[1:] == quantiles[:-1]], "right")
    edges: list[float] = np.union1d(quantiles, ordered[past_ties[past_ties < len(ordered)]])[1:].tolist()
    return edges


class Encoder(Struct, array_like=True, frozen=True, dict=True):
    """Encodes all the features. The first column is the constant 1, and each feature's columns follow."""

    features: list[Feature]

    @classmethod
    def learn(cls, contexts: Contexts, variants: int) -> "Encoder":
        """Learns an encoder. The number of `variants` limits its width, and the widest features are cut."""
        room = min(MAX_COLUMNS, isqrt(MAX_COVARIANCES // (variants + 1))) - 1
        width = min(MAX_FEATURE_COLUMNS, max(1, MAX_FEATURE_WEIGHTS // variants))
        features = [Feature.learn(contexts, at, width) for at in range(len(contexts.texts))]
        while width > 1 and sum(min(feature.width, width) for feature in features) > room:
            width -= 1
        return cls(
            [
                each if each.width <= width else Feature.learn(contexts, at, width)
                for at, each in enumerate(features)
            ]
        )

    @cached_property
    def spans(self) -> list[slice]:
        """The slice of the columns that each feature has."""
        return [
            slice(*ends) for ends in pairwise(accumulate((each.width for each in self.features), initial=1))
        ]

    @cached_property
    def width(self) -> int:
        return 1 + sum(feature.width for feature in self.features)

    def levels(self, contexts: Contexts) -> Ints:
        """Returns the level of each feature in each context: (features, rows)."""
        levels = [feature.levels(contexts, at) for at, feature in enumerate(self.features)]
        return np.array(levels, np.intp).reshape(len(levels), len(contexts))

    def columns(self, levels: Ints) -> Floats:
        """Returns the encoded columns for these levels: (columns, rows)."""
        columns = np.empty((self.width, levels.shape[1]))
        self.fill(columns, levels)
        return columns

    def fill(self, columns: Floats, levels: Ints) -> None:
        columns[0] = 1
        for feature, span, own in zip(self.features, self.spans, levels, strict=True):
            feature.table.take(own, 1, columns[span], "clip")

    def encode(self, contexts: Sequence[Sequence[Value]]) -> Floats:
        """Returns the encoded contexts, (rows, columns). For many rows, passing a `Contexts` is faster."""
        if isinstance(contexts, Contexts):
            return self.columns(self.levels(contexts)).T
        cells, starts, owners = self._lookup
        levels = [[0, *map(Feature.level, self.features, context)] for context in contexts]
        return cells.take(np.array(levels, np.intp).reshape(-1, len(self.features) + 1)[:, owners] + starts)

    @cached_property
    def _lookup(self) -> tuple[Floats, Ints, Ints]:
        """The arrays `(cells, starts, owners)`, with which `encode` looks up each column's value.

        `cells` is the intercept's table and then each feature's, flattened. A column's value at a level is
        `cells[starts[column] + level]`. `owners[column]` is its feature's number from 1; 0 is the intercept.
        """
        tables = [np.ones((1, 1)), *(feature.table for feature in self.features)]
        owners = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        lengths = np.array([table.shape[1] for table in tables])[owners]
        return np.concatenate([table.ravel() for table in tables]), lengths.cumsum() - lengths, owners
