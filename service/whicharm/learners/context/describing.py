"""Says in plain words which features change the winner, and which variant suits which values."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Annotated

import numpy as np
from msgspec import Struct
from scipy.special import ndtr

from whicharm.learners.context.encoding import Encoder, Feature
from whicharm.learners.context.observations import MISSING
from whicharm.model.validation import means
from whicharm.policies import Floats

MAX_GROUPS = 8
# A feature changes the winner if it does so for this share of the visitors.
MIN_CHANGED_SHARE = 0.01
# Values are said to suit a variant if it has this chance of being best for them.
_CLEAR_CHANCE = 0.9
_UNCLEAR = ""  # in place of a variant's name
_DRAWS = 100
_VISITORS = 300


class FeatureGroup(Struct):
    values: Annotated[str, means("A value, or a range of them, in words.")]
    variant: Annotated[str, means("The one that suits them best.")]
    share: Annotated[float, means("Of the trials.")]


class Finding(Struct):
    name: str  # the feature's
    matters: float  # the chance that it changes the winner
    groups: list[FeatureGroup]


class Loss(Struct):
    """The visitors most likely to be worse off under one variant than under another."""

    feature: str
    chance: float  # that they are
    group: FeatureGroup  # its `variant` is the one that is better for them


def findings(
    features: Sequence[str],
    variants: Sequence[str],
    encoder: Encoder,
    weights: Floats,
    covariances: Floats,
    chances: list[float],
) -> list[Finding]:
    """Returns, for each feature, the chance that it changes the winner and which values suit which variant.

    Only a change for at least `MIN_CHANGED_SHARE` of the visitors counts.
    `chances` has each feature's chance of having any effect that differs between the variants.
    """
    # A fixed seed makes the findings a function of the model. So does the symmetric square root: the
    # eigenvectors alone differ between processors.
    rng = np.random.default_rng(0)
    spreads, axes = np.linalg.eigh(covariances)
    root = (axes * np.sqrt(np.maximum(spreads, 0))[:, None]) @ axes.swapaxes(1, 2)
    draws = (weights[..., None] + root @ rng.standard_normal((*weights.shape, _DRAWS))).transpose(2, 1, 0)
    levels = [np.cumsum(each.shares).searchsorted(rng.random(_VISITORS)) for each in encoder.features]
    visitors = encoder.columns(np.array(levels, np.intp).reshape(-1, _VISITORS)).T
    log_odds = visitors @ draws
    winners, results = log_odds.argmax(-1), []
    for name, feature, span, chance in zip(features, encoder.features, encoder.spans, chances, strict=True):
        changed = (log_odds - visitors[:, span] @ draws[:, span]).argmax(-1) != winners
        matters = chance * float((changed.mean(1) >= MIN_CHANGED_SHARE).mean())
        best = (weights[:, :1] + weights[:, span] @ feature.table).argmax(0)
        drawn_best = (draws[:, :1] + feature.table.T @ draws[:, span]).argmax(-1)
        is_clear = (drawn_best == best).mean(0) >= _CLEAR_CHANCE
        suited = [variants[at] if clear else _UNCLEAR for at, clear in zip(best, is_clear, strict=True)]
        results.append(Finding(name, matters, _groups(feature, suited)))
    return results


def likeliest_loss(
    features: Sequence[str],
    variants: Sequence[str],
    encoder: Encoder,
    weights: Floats,
    covariances: Floats,
    chances: list[float],
    margin: float,
) -> Loss | None:
    """Finds the values of one feature that most likely do worse under the first variant than under another.

    They hold at least `MIN_CHANGED_SHARE` of the visitors. Only a loss above `margin`, in log odds, counts.
    The other arguments are those of `findings`.
    """
    losses = []
    for name, feature, span, chance in zip(features, encoder.features, encoder.spans, chances, strict=True):
        levels = np.zeros((len(feature.shares), encoder.width))
        levels[:, 0], levels[:, span] = 1, feature.table.T
        means, variances = weights @ levels.T, ((levels @ covariances) * levels).sum(-1)
        errors = np.sqrt(np.maximum(variances[1:] + variances[0], 1e-12))
        by_rival = chance * ndtr((means[1:] - means[0] - margin) / errors)
        worse = by_rival.max(0)
        order = np.argsort(-worse)
        is_enough = np.cumsum(np.take(feature.shares, order)) >= MIN_CHANGED_SHARE
        least = float(worse[order[is_enough.argmax()]])
        # The group takes in the values that are about as likely to lose, such as the rest of a range.
        better = np.where(
            worse >= min(least, _CLEAR_CHANCE), np.take(variants[1:], by_rival.argmax(0)), _UNCLEAR
        )
        if groups := _groups(feature, better.tolist()):
            losses.append(Loss(name, least, max(groups, key=lambda group: group.share)))
    return max(losses, key=lambda loss: loss.chance, default=None)


def _groups(feature: Feature, best: list[str]) -> list[FeatureGroup]:
    """Returns the feature's ranges and texts, each with its best variant, which `best` names for each level.

    Unseen and `_UNCLEAR` ones are left out. More than `MAX_GROUPS` are merged into one for each variant.
    """
    shares, first = feature.shares, feature.first_range
    names = ["missing", "other", *(text.decode(errors="replace") or "empty" for text in feature.texts)]
    texts = [
        FeatureGroup(names[level], best[level], shares[level]) for level in (*range(2, first), 1, MISSING)
    ]
    ranges = []
    for variant, run in groupby(range(first, len(shares)), best.__getitem__):
        levels = list(run)
        words = _range_words(feature.edges, levels[0] - first, levels[-1] - first)
        ranges.append(FeatureGroup(words, variant, sum(shares[level] for level in levels)))
    ranges, texts = (
        [each for each in kind if each.share > 0 and each.variant != _UNCLEAR] for kind in (ranges, texts)
    )
    return ranges + texts if len(ranges + texts) <= MAX_GROUPS else _merged(ranges, texts)


def _merged(ranges: list[FeatureGroup], texts: list[FeatureGroup]) -> list[FeatureGroup]:
    """Merges the groups into one for each variant, which lists its ranges and then its commonest texts."""
    groups = []
    ordered = ranges + sorted(texts, key=lambda group: -group.share)
    for variant in dict.fromkeys(group.variant for group in ordered):
        own = [group for group in ordered if group.variant == variant]
        names = [group.values for group in own]
        words = ", ".join(names) if len(names) <= 4 else f"{', '.join(names[:3])} and {len(names) - 3} more"
        groups.append(FeatureGroup(words, variant, sum(group.share for group in own)))
    return groups


def _range_words(edges: list[float], first: int, last: int) -> str:
    """Words the ranges `first` to `last`, inclusive, as in "10 to 20", which means 10 ≤ x < 20."""
    if first == 0:
        return "any number" if last == len(edges) else f"under {_edge_words(edges, last)}"
    low = _edge_words(edges, first - 1)
    return f"{low} or more" if last == len(edges) else f"{low} to {_edge_words(edges, last)}"


def _edge_words(edges: list[float], at: int) -> str:
    """Formats `edges[at]` in three significant digits, or more if needed to tell it from its neighbours."""
    edge = edges[at]  # some visitor's own number, which is one reason to round it
    gap = min(
        (abs(edge - other) for other in edges[max(at - 1, 0) : at + 2] if other != edge), default=math.inf
    )
    texts = (f"{edge:.{digits}g}" for digits in range(3, 18))
    rounded = next(float(text) for text in texts if abs(float(text) - edge) < gap / 2 or float(text) == edge)
    return f"{rounded:,}".removesuffix(".0")
