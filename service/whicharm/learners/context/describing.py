"""Says in plain words which features change the winner, and which variant suits which values."""

import math
from itertools import groupby
from typing import NamedTuple

import numpy as np

from whicharm.learners.context.encoding import Encoder, Feature
from whicharm.learners.context.observations import MISSING
from whicharm.policies import Floats

MAX_GROUPS = 8
# A feature changes the winner if it does so for this share of the visitors.
MIN_CHANGED_SHARE = 0.01
# Values are said to suit a variant if it has this chance of being best for them.
_CLEAR_CHANCE = 0.9
_UNCLEAR = -1
_DRAWS = 100
_VISITORS = 300


class Group(NamedTuple):
    values: str
    variant: int  # the best for these values, with the other features at their average
    share: float  # of the trials


class Finding(NamedTuple):
    matters: float  # the chance that the feature changes the winner
    groups: list[Group]


def findings(
    encoder: Encoder, variants: list[int], weights: Floats, covariances: Floats, chances: list[float]
) -> list[Finding]:
    """Returns each feature's finding. `chances` are those of its having any effect between variants."""
    # A fixed seed makes the findings a function of the model.
    rng = np.random.default_rng(0)
    spreads, axes = np.linalg.eigh(covariances)
    noise = np.sqrt(np.maximum(spreads, 0))[..., None] * rng.standard_normal((*weights.shape, _DRAWS))
    draws = (weights[..., None] + axes @ noise).transpose(2, 1, 0)
    levels = [np.cumsum(each.shares).searchsorted(rng.random(_VISITORS)) for each in encoder.features]
    visitors = encoder.columns(np.array(levels, np.intp).reshape(-1, _VISITORS)).T
    log_odds = visitors @ draws
    winners, results = log_odds.argmax(-1), []
    for feature, span, chance in zip(encoder.features, encoder.spans, chances, strict=True):
        changed = (log_odds - visitors[:, span] @ draws[:, span]).argmax(-1) != winners
        matters = chance * float((changed.mean(1) >= MIN_CHANGED_SHARE).mean())
        best = (weights[:, :1] + weights[:, span] @ feature.table).argmax(0)
        drawn_best = (draws[:, :1] + feature.table.T @ draws[:, span]).argmax(-1)
        is_clear = (drawn_best == best).mean(0) >= _CLEAR_CHANCE
        results.append(
            Finding(matters, _groups(feature, np.where(is_clear, np.take(variants, best), _UNCLEAR).tolist()))
        )
    return results


def _groups(feature: Feature, best: list[int]) -> list[Group]:
    """Returns the groups of values that clearly suit a variant, given each level's."""
    shares, first = feature.shares, feature.first_range
    names = ["missing", "other", *(text.decode(errors="replace") or "empty" for text in feature.texts)]
    texts = [Group(names[level], best[level], shares[level]) for level in (*range(2, first), 1, MISSING)]
    ranges = []
    for variant, run in groupby(range(first, len(shares)), best.__getitem__):
        levels = list(run)
        words = _range_words(feature.edges, levels[0] - first, levels[-1] - first)
        ranges.append(Group(words, variant, sum(shares[level] for level in levels)))
    ranges, texts = (
        [each for each in kind if each.share > 0 and each.variant != _UNCLEAR] for kind in (ranges, texts)
    )
    return ranges + texts if len(ranges + texts) <= MAX_GROUPS else _merged(ranges, texts)


def _merged(ranges: list[Group], texts: list[Group]) -> list[Group]:
    """Returns one group for each variant, which names its commonest values."""
    groups = []
    ordered = ranges + sorted(texts, key=lambda group: -group.share)
    for variant in dict.fromkeys(group.variant for group in ordered):
        own = [group for group in ordered if group.variant == variant]
        names = [group.values for group in own]
        words = ", ".join(names) if len(names) <= 4 else f"{', '.join(names[:3])} and {len(names) - 3} more"
        groups.append(Group(words, variant, sum(group.share for group in own)))
    return groups


def _range_words(edges: list[float], first: int, last: int) -> str:
    """Names the ranges from `first` to `last`. The upper end is not part of them."""
    if first == 0:
        return "any number" if last == len(edges) else f"under {_edge_words(edges, last)}"
    low = _edge_words(edges, first - 1)
    return f"{low} or more" if last == len(edges) else f"{low} to {_edge_words(edges, last)}"


def _edge_words(edges: list[float], at: int) -> str:
    """Writes an edge in three digits, or in as many more as tell it from its neighbours."""
    edge = edges[at]  # some visitor's own number, which is one reason to round it
    gap = min(
        (abs(edge - other) for other in edges[max(at - 1, 0) : at + 2] if other != edge), default=math.inf
    )
    texts = (f"{edge:.{digits}g}" for digits in range(3, 18))
    rounded = next(float(text) for text in texts if abs(float(text) - edge) < gap / 2 or float(text) == edge)
    return f"{rounded:,}".removesuffix(".0")
