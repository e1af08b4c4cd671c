"""The conditions of a simulation: its length, the true rates, and how rewards and offers behave."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from whicharm.model.definition import DAY_SECONDS, DEFAULT_WINDOW_SECONDS
from whicharm.model.metric import Aggregate
from whicharm.offline.files.rates import Rates
from whicharm.offline.rehearsal import DECISION_MS
from whicharm.policies import Floats

Drift = Literal["none", "rising", "falling", "sine", "step", "burst", "swap"]

# Order values follow a gamma law of this shape: a standard deviation of 0.7 times the mean.
_ORDER_SHAPE = 2.0


class Delays(NamedTuple):
    """Reward delays in calendar time: a mixture of lognormal laws."""

    shares: Floats  # (laws,), or (K, laws)
    median_seconds: Floats  # likewise
    sigmas: Floats

    def for_variants(self, variants: int) -> "Delays":
        return Delays(*(np.broadcast_to(each, (variants, np.shape(each)[-1])) for each in self))


@dataclass(frozen=True)
class Scenario:
    """Times and delays are fractions of `decisions`. `rates` is empty when simulating contexts or duels."""

    rates: Floats  # chances of a success: (experiments, K), or (experiments, segments, K) with equal segments
    decisions: int
    drift: Drift = "none"
    orders: Floats | None = None  # (K,): a success's mean worth, as a share of the range; else 1
    delay: Floats | float = 0.0  # a reward's mean delay, for all variants or for each
    eligible: float = 1.0  # each variant's chance of being on offer in an epoch
    last_joins: float = 0.0  # when the last variant is added
    periods: Rates | None = None  # the one experiment's rates over time, in place of `rates`
    half_life: float | None = None  # this and `window` replace the times in the learner's config
    window: float | None = None  # unless given, the default in calendar time, or else twice the mean delay
    planned_trials: int | None = None
    per_day: float | None = None  # the decisions in a day, which give the run calendar time
    delays: Delays | None = None  # in place of `delay`
    order_sigma: float | None = None  # makes orders lognormal, with this deviation of their logarithm
    aggregate: Aggregate = "first"  # under "mean", a success is an event, and the rate is its mean worth

    @property
    def decision_ms(self) -> float:
        """The time between two decisions."""
        return DAY_SECONDS * 1000 / self.per_day if self.per_day else DECISION_MS

    @property
    def window_decisions(self) -> float:
        if self.window is None and self.per_day:
            return DEFAULT_WINDOW_SECONDS * 1000 / self.decision_ms
        return float(2 * np.mean(self.delay) if self.window is None else self.window) * self.decisions

    @property
    def is_delayed(self) -> bool:
        return bool(np.any(self.delay) or self.delays)

    def share_in_time(self, variants: int) -> Floats:
        """Returns the share of each variant's rewards that arrive within the window."""
        window = self.window_decisions
        if self.delays:
            shares, medians, sigmas = self.delays.for_variants(variants)
            by_law = shares * ndtr(np.log(window * self.decision_ms / 1000 / medians) / sigmas)
            return np.asarray(by_law.sum(-1))
        means = np.broadcast_to(self.delay, variants) * self.decisions
        return np.asarray(
            -np.expm1(-np.divide(window, means, out=np.full(variants, np.inf), where=means > 0))
        )

    def draw_delays(self, variants: NDArray[np.intp], count: int, rng: np.random.Generator) -> Floats:
        """Draws the delay, in decisions, of one reward for each entry of `variants`, of `count` variants."""
        if not self.delays:
            means = np.broadcast_to(self.delay, count) * self.decisions
            return rng.exponential(means[variants], len(variants))
        shares, medians, sigmas = self.delays.for_variants(count)
        laws = variants, (rng.random((len(variants), 1)) > shares.cumsum(-1)[variants, :-1]).sum(-1)
        return rng.lognormal(np.log(medians[laws] * 1000 / self.decision_ms), sigmas[laws], len(variants))

    @property
    def is_textbook(self) -> bool:
        """Whether the regret bounds apply: immediate 0/1 rewards, steady rates, no segments, all on offer."""
        plain = self.drift == "none" and self.periods is None and self.orders is None and self.rates.ndim == 2
        return plain and not self.is_delayed and (self.eligible, self.last_joins) == (1, 0)

    def chances(self, rates: Floats, decision: float) -> Floats:
        """Returns the success chances at this decision, with drift applied. Any `periods` replace `rates`."""
        progress = decision / self.decisions
        if self.periods:
            rates = np.broadcast_to(self.periods.at(progress), rates.shape)
        if self.drift == "swap":
            return rates if progress < 0.5 else rates[..., ::-1]
        factor = {
            "none": 1.0,
            "rising": 0.6 + progress,
            "falling": 1.6 - progress,
            "sine": 1 + 0.5 * math.sin(10 * math.pi * progress),
            "step": 1.0 if progress < 0.15 else 2.0,
            "burst": 4.0 if 0.1 < progress < 0.15 else 1.0,
        }[self.drift]
        return np.minimum(rates * factor, 1.0)

    def steady_until(self, decision: int) -> int:
        """Returns the decision up to which the rates may be taken as constant."""
        ends = np.ceil(self.periods.shares.cumsum() * self.decisions) if self.periods else np.zeros(0)
        return int(
            ends[ends > decision].min(initial=min(decision + max(1, self.decisions // 100), self.decisions))
        )

    def means(self, chances: Floats) -> Floats:
        """Returns the mean rewards, given the chances of a success."""
        if self.aggregate == "mean":
            return np.broadcast_to(1.0 if self.orders is None else self.orders, chances.shape)
        return chances if self.orders is None else chances * self.orders

    def worth(self, variants: NDArray[np.intp], rng: np.random.Generator) -> Floats:
        """Draws the reward of one success for each entry of `variants`."""
        if self.orders is None:
            return np.ones(len(variants))
        if sigma := self.order_sigma:
            return np.minimum(rng.lognormal(np.log(self.orders[variants]) - sigma**2 / 2, sigma), 1)
        return np.minimum(rng.gamma(_ORDER_SHAPE, self.orders[variants] / _ORDER_SHAPE), 1)
