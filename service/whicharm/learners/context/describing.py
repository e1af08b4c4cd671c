"""Says in plain words which features change the winner, and which variant suits which values."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, NamedTuple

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


class JointGroup(NamedTuple):
    """The visitors who have one of some values of a feature, and one of some values of another."""

    first: str  # the values in words, or empty for any
    second: str
    variant: str  # the one that suits them best
    share: float  # of the trials, were the two features independent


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
    rng = np.random.default_rng(0)  # a fixed seed makes the findings a function of the model
    draws = _draws(weights, covariances, rng)
    levels = [np.cumsum(each.shares).searchsorted(rng.random(_VISITORS)) for each in encoder.features]
    visitors = encoder.columns(np.array(levels, np.intp).reshape(-1, _VISITORS)).T
    log_odds = visitors @ draws
    winners, results = log_odds.argmax(-1), []
    for name, feature, span, chance in zip(features, encoder.features, encoder.spans, chances, strict=True):
        changed = (log_odds - visitors[:, span] @ draws[:, span]).argmax(-1) != winners
        matters = chance * float((changed.mean(1) >= MIN_CHANGED_SHARE).mean())
        suited = _suited(_visitors_by_level(encoder, feature, span), variants, weights, draws)
        results.append(Finding(name, matters, _groups(feature, suited)))
    return results


def joint_groups(
    pair: tuple[int, int], variants: Sequence[str], encoder: Encoder, weights: Floats, covariances: Floats
) -> list[JointGroup]:
    """Returns which variant suits whom, by the two features at these places. No visitor is in two groups."""
    draws = _draws(weights, covariances, np.random.default_rng(0))
    (first, first_span), (second, second_span) = ((encoder.features[at], encoder.spans[at]) for at in pair)
    visitors, patterns = _visitors_by_level(encoder, second, second_span), []
    for columns in first.table.T:
        visitors[:, first_span] = columns
        suited = _suited(visitors, variants, weights, draws)
        patterns.append(
            [each if share else _UNCLEAR for each, share in zip(suited, second.shares, strict=True)]
        )
    # Values of the second feature for which the first makes no difference need no word of it.
    present = [each for each, share in zip(patterns, first.shares, strict=True) if share]
    agreed = [own[0] if len(set(own)) == 1 else _UNCLEAR for own in zip(*present, strict=True)]
    groups = [JointGroup("", each.values, each.variant, each.share) for each in _groups(second, agreed)]
    patterns = [
        [_UNCLEAR if known else own for own, known in zip(each, agreed, strict=True)] for each in patterns
    ]
    # Values of the first go together if they agree for every value of the second.
    for own in _groups(first, [str(patterns.index(each)) for each in patterns]):
        within = _groups(second, patterns[int(own.variant)])
        if len({each.variant for each in within}) == 1 and math.isclose(
            sum(each.share for each in within), 1
        ):
            within = [FeatureGroup("", within[0].variant, 1)]
        groups += [
            JointGroup(own.values, each.values, each.variant, own.share * each.share) for each in within
        ]
    return groups


def _draws(weights: Floats, covariances: Floats, rng: np.random.Generator) -> Floats:
    """Returns draws of the weights from their posterior, (draws, columns, variants)."""
    # The square root is symmetric, since the eigenvectors alone differ between processors.
    spreads, axes = np.linalg.eigh(covariances)
    root = (axes * np.sqrt(np.maximum(spreads, 0))[:, None]) @ axes.swapaxes(1, 2)
    noise = root @ rng.standard_normal((*weights.shape, _DRAWS))
    return np.asarray(weights[..., None] + noise).transpose(2, 1, 0)


def _visitors_by_level(encoder: Encoder, feature: Feature, span: slice) -> Floats:
    """Returns the columns of a visitor at each level of the feature, who is average in the others."""
    visitors = np.zeros((len(feature.shares), encoder.width))
    visitors[:, 0], visitors[:, span] = 1, feature.table.T
    return visitors


def _suited(visitors: Floats, variants: Sequence[str], weights: Floats, draws: Floats) -> list[str]:
    """Returns the variant that is best for each visitor, or `_UNCLEAR`."""
    best = (visitors @ weights.T).argmax(-1)
    is_clear = ((visitors @ draws).argmax(-1) == best).mean(0) >= _CLEAR_CHANCE
    return [variants[at] if clear else _UNCLEAR for at, clear in zip(best, is_clear, strict=True)]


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
        levels = _visitors_by_level(encoder, feature, span)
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
