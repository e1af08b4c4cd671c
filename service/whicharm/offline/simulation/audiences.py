"""Visitors with contexts, and what each variant would earn from each of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from whicharm.learners.context.observations import MISSING, NUMBER, Contexts
from whicharm.offline.files.features import Classified
from whicharm.policies import Floats
from whicharm.stats.sums import Ints

Case = Literal["useless", "base", "category", "number", "junk", "equal"]

_FEATURES = ["device", "browser", "returning", "country", "source", "basket", "hour", "visits"]
_JUNK = ["id", "campaign", "time"]
_USUAL_RATE = 0.04


class AudienceSample(NamedTuple):
    contexts: Contexts
    chances: Floats  # of a success: (visitors, K)


@dataclass(frozen=True)
class Audience:
    """A population of visitors. `draw` returns a given number of them at random."""

    features: list[str]
    variants: list[str]
    draw: Callable[[int, np.random.Generator], AudienceSample]


def shop(case: Case) -> Audience:
    """Returns a made-up shop's visitors, who convert at about 4%, and four variants. The cases are:

    - useless: the first variant is the best for everyone, and no feature affects the rate.
    - base: the first variant is still the best, but (as in all cases below) features move the base rate.
    - category: each device has its own best variant.
    - number: one variant suits large baskets, one small ones, and one those in between.
    - junk: `category`, with three more features that no model should try to learn from.
    - equal: each variant suits one quarter of the day, so that all are equal on average.
    """
    features = _FEATURES + _JUNK if case == "junk" else _FEATURES
    return Audience(features, list("abcd"), lambda count, rng: _shoppers(case, count, rng))


def _shoppers(case: Case, count: int, rng: np.random.Generator) -> AudienceSample:
    def pick(weights: list[float] | Floats) -> Ints:
        return rng.choice(len(weights), count, p=np.divide(weights, np.sum(weights)))

    device, returning, hour = pick([55, 35, 10]), pick([70, 30]), rng.integers(24, size=count)
    has_basket = rng.random(count) >= 0.2
    size = rng.standard_normal(count) * has_basket
    columns = [
        _texts(device, ["phone", "desktop", "tablet"]),
        _texts(pick([50, 20, 15, 10, 5]), ["chrome", "safari", "edge", "firefox", "opera"]),
        _texts(returning, ["false", "true"]),
        _texts(pick(1 / np.arange(1, 21)), [f"country-{rank}" for rank in range(1, 21)]),
        _texts(pick(1 / np.arange(1, 7)), ["search", "direct", "social", "email", "ads", "referral"]),
        _numbers(np.where(has_basket, np.exp(3.5 + size), np.nan)),
        _numbers(hour),
        _numbers(rng.geometric(0.3, count)),
    ]
    if case == "junk":
        columns += [
            _texts(np.arange(count), [f"user-{at}" for at in range(count)]),
            _texts(rng.integers(1000, size=count), [f"campaign-{at}" for at in range(1000)]),
            _numbers(1.7e9 + 10 * np.arange(count)),
        ]
    log_odds = np.full((count, 4), logit(_USUAL_RATE))
    if case != "useless":
        log_odds += (np.array([-0.4, 0.4, 0])[device] + 0.8 * (returning - 0.3) + 0.4 * size)[:, None]
    if case == "number":
        log_odds += size[:, None] * np.array([0.35, -0.35, 0, 0]) + np.array([0, 0, 0.15, 0])
    elif case in ("useless", "base"):
        log_odds[:, 0] += logit(0.05) - logit(_USUAL_RATE)
    else:
        suited = hour // 6 if case == "equal" else device
        log_odds[np.arange(count), suited] += logit(0.06) - logit(_USUAL_RATE)
    codes, numbers, texts = zip(*columns, strict=True)
    return AudienceSample(Contexts(np.array(codes), np.array(numbers), list(texts)), expit(log_odds))


def _texts(picks: Ints, names: list[str]) -> tuple[Ints, Floats, dict[str, int]]:
    codes = {name: code for code, name in enumerate(names, NUMBER + 1)}
    return picks + NUMBER + 1, np.full(len(picks), np.nan), codes


def _numbers(numbers: NDArray[np.number]) -> tuple[Ints, Floats, dict[str, int]]:
    return np.where(np.isnan(numbers), MISSING, NUMBER), numbers.astype(float), {}


def of_classes(rows: Classified) -> Audience:
    """Returns a file's rows as visitors. Each class is a variant, which succeeds only on rows of that class.

    Rows come in a random order, and no row is repeated until all have been used.
    """

    def draw(count: int, rng: np.random.Generator) -> AudienceSample:
        rounds = -(-count // len(rows.classes))
        order = np.concatenate([rng.permutation(len(rows.classes)) for _ in range(rounds)])[:count]
        return AudienceSample(rows.contexts[order], np.eye(len(rows.names))[rows.classes[order]])

    return Audience(rows.features, rows.names, draw)
