"""Learns the priors' variances from the data (empirical Bayes), which shrinks useless features to 0.

Each feature's variance has a spike-and-slab prior: it is zero, or one of a grid of values.
"""

from collections.abc import Callable

import numpy as np
from msgspec import Struct
from scipy.special import expit

from whicharm.learners.context.design import Design
from whicharm.learners.context.fitting import WeightsPosterior
from whicharm.policies import Floats

_SLAB = 0.01 * 3.0 ** np.arange(9)
_LOG_SLAB_CHANCES = np.log(_SLAB**-0.5 / (_SLAB**-0.5).sum())
# Time has many steps, and each is small.
_STEP_SCALE = 0.3
MIN_VARIANCE = 1e-6
BASE_VARIANCE = 10.0
# The least variance of the variants' average effects, which is the default policy's usual prior.
MIN_VARIANT_VARIANCE = 0.1
# Before any data, one feature in this many is expected to matter.
PRIOR_FEATURES = 10


class Priors(Struct, array_like=True, frozen=True):
    """The prior variances of the regression's weights, in log odds. The lists are by feature."""

    shared: list[float]  # of a feature's effect on all the variants
    own: list[float]  # of its further effect on each
    chances: list[float]  # that this further effect exists
    variant: float = MIN_VARIANT_VARIANCE
    step: float = 0.01
    offer: float = 0.1

    @classmethod
    def initial(cls, features: int) -> "Priors":
        return cls([0.1] * features, [0.01] * features, [1 / PRIOR_FEATURES] * features)

    def by_column(self, design: Design) -> tuple[Floats, Floats]:
        """Returns the prior variances, by column, of the shared weights and of each variant's own weights."""
        widths = [1, *(feature.width for feature in design.encoder.features)]
        ends = design.encoder.width, design.walk_span.stop, design.time_span.stop, design.offer_span.stop
        variances = [BASE_VARIANCE, *self.shared, self.step, BASE_VARIANCE, self.offer]
        shared = np.repeat(variances, [*widths, *np.diff(ends)])
        return shared, np.repeat([self.variant, *self.own], widths)

    def renewed(self, design: Design, posterior: WeightsPosterior) -> "Priors":
        """Returns new priors after one empirical-Bayes step. `posterior` was fitted with the present ones."""

        def shared(span: slice, old: float, scale: float = 1.0) -> float:
            covariance = posterior.shared_covariance[span, span]
            return _renew(posterior.shared[span], lambda: covariance, old, 0.5, scale)[0]

        def own(span: slice, old: float, chance: float) -> tuple[float, float]:
            return _renew(
                posterior.own[:, span].ravel(), lambda: posterior.joint_covariance(span), old, chance
            )

        spans = design.encoder.spans
        usual = (1 + sum(self.chances)) / (PRIOR_FEATURES + len(spans))
        effects = [own(span, old, usual) for span, old in zip(spans, self.own, strict=True)]
        return Priors(
            [shared(span, old) for span, old in zip(spans, self.shared, strict=True)],
            [variance for variance, _ in effects],
            [chance for _, chance in effects],
            max(own(slice(1), self.variant, 1 - 1e-9)[0], MIN_VARIANT_VARIANCE),
            shared(design.walk_span, self.step, _STEP_SCALE),
            shared(design.offer_span, self.offer),
        )


def _renew(
    mean: Floats, covariance: Callable[[], Floats], old: float, chance: float, scale: float = 1.0
) -> tuple[float, float]:
    """Returns a new prior variance for a group of weights, and the chance that they are not all zero.

    `mean` and `covariance` are their posterior under the prior variance `old`. `chance` is the prior chance
    that they are not all zero, and `scale` multiplies the candidate variances.
    """
    if not len(mean):
        return old, 0.0
    spreads, axes = np.linalg.eigh(covariance())
    spreads = np.maximum(spreads, old * 1e-12)
    slab = scale * _SLAB
    gained = slab[:, None] * np.maximum(1 / spreads - 1 / old, 0)
    scores = (mean @ axes / spreads) ** 2
    logs = _LOG_SLAB_CHANCES + (slab[:, None] * scores / (1 + gained) - np.log1p(gained)).sum(1) / 2
    weights = np.exp(logs - logs.max())
    exists = float(expit(logs.max() + np.log(weights.sum() * chance / (1 - chance))))
    wanted = max(exists * float(weights @ slab / weights.sum()), MIN_VARIANCE)
    # Half a step, since all the features move at once and may stand in for each other.
    return (old * wanted) ** 0.5, exists
