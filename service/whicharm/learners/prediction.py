"""Predicts a trial's outcome from its attributes, so that comparisons can take out the noise they explain.

The model is a ridge regression, pooled over the variants and fitted to other trials than those it predicts.
It allocates nothing, and a poor one can only fail to help: see `inference/adjustment.py`.
"""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from msgspec import Struct

from whicharm.learners.context.encoding import Encoder
from whicharm.learners.context.observations import Contexts
from whicharm.policies import Bools, Floats
from whicharm.stats.sums import Ints

# A fit reads at most this many trials, and this many values.
_SAMPLE_TRIALS, _SAMPLE_VALUES = 20_000, 200_000
_LEAST_REWARDED = 30
# The age at which rewards begin is read from this many recent ones, less the quickest few as strays.
RECENT_REWARDS, _STRAYS = 300, 4
# The sample is looked at whenever the trials have grown by this share, or this number if that is more.
_REVIEW_GROWTH, _LEAST_STEP = 0.25, 100
# It is fitted again once it has this many times the rewarded trials, or once the trials have doubled.
_REFIT_GROWTH, _LONGEST_STEP = 1.5, 200_000
# A model that explains less of the variance is not worth the cost of storing its predictions.
_LEAST_EXPLAINED = 0.01
_FIRST_PENALTY, _PENALTY_ROUNDS = 50.0, 8
_PERIODS = 8  # the sample is centred within each of so many stretches of time
_REACH = 20  # a number is wild if it lies this many times the usual range outside that range
_HUGE = 1e100  # whose square is still finite


class OutcomeModel(Struct, array_like=True, frozen=True):
    """A linear model. It reads the encoder's columns, and each number itself, since ranks lose long tails."""

    encoder: Encoder
    bounds: list[tuple[float, float, float]]  # each attribute's least, usual and greatest number
    weights: list[float]

    @classmethod
    def fit(cls, contexts: Contexts, totals: Floats, events: Floats | None = None) -> Self | None:
        """Fits trials, in order of time, with their excess so far. Returns None if it would explain nothing.

        Under a mean for each event, pass each trial's number of `events` too.
        """
        outcomes = totals if events is None else totals - events * totals.sum() / max(events.sum(), 1)
        if not (sizes := np.abs(outcomes[outcomes != 0])).size:
            return None
        # One huge reward must not decide the fit. And as shares of the mean size, predictions stay alike
        # while rewards are still arriving.
        most = np.quantile(sizes, 0.995, method="lower")
        outcomes = np.clip(outcomes / most, -1, 1)
        outcomes /= np.abs(outcomes).mean()
        model = cls(Encoder.learn(contexts, 1), list(map(_bounds, contexts.numbers)), [])
        rows = np.vstack([model._columns(contexts), outcomes])
        means = rows.mean(1)
        # Older trials have had longer to pay, which an attribute that moves with time must not explain.
        for period in np.array_split(rows, min(_PERIODS, len(outcomes)), axis=1):
            period -= period.mean(1, keepdims=True)
        attributes = np.arange(len(model.bounds))
        owners = np.append(np.repeat(attributes, [each.width for each in model.encoder.features]), attributes)
        if (slopes := _ridge(rows[1:] @ rows[1:].T / len(outcomes), len(outcomes), owners)) is None:
            return None
        return cls(model.encoder, model.bounds, [float(-slopes @ means[1:-1]), *slopes.tolist()])

    def predict(self, contexts: Contexts) -> Floats:
        """Returns how far above the usual each outcome should be, as a share of the outcomes' mean size."""
        return np.asarray(np.array(self.weights) @ self._columns(contexts))

    def _columns(self, contexts: Contexts) -> Floats:
        least, usual, most = np.array(self.bounds).T[..., None]
        is_tame = _is_tame(contexts.numbers, least, most)
        numbers = np.where(is_tame, np.clip(contexts.numbers, least, most) - usual, 0)
        by_rank = self.encoder.columns(self.encoder.levels(contexts))
        return np.vstack([by_rank, numbers / np.where(most > least, most - least, 1)])


def _bounds(numbers: Floats) -> tuple[float, float, float]:
    """Returns the least, usual and greatest of an attribute's numbers, leaving out any wild ones."""
    if not (distinct := np.unique(np.clip(numbers[~np.isnan(numbers)], -_HUGE, _HUGE))).size:
        return 0.0, 0.0, 0.0
    tame = distinct[_is_tame(distinct, *np.quantile(distinct, [0.1, 0.9], method="nearest"))]
    least, usual, most = np.quantile(tame, [0.001, 0.5, 0.999], method="nearest").tolist()
    return least, usual, most


def _is_tame(numbers: Floats, low: Floats, high: Floats) -> Bools:
    """Marks the numbers that are not so far outside these two that they may be errors, or codes."""
    reach = _REACH * (high - low)
    return (low - reach <= numbers) & (numbers <= high + reach)


def _ridge(covariances: Floats, trials: int, owners: Ints) -> Floats | None:
    """Returns the slopes of the last column on the others, or None if they explain too little.

    `owners` has each column's attribute. An attribute's columns share a penalty, which MacKay's evidence
    updates learn. So useless attributes drop out, and do not blur a useful one.
    """
    deviations = np.sqrt(covariances.diagonal())
    if deviations[-1] < 1e-9:
        return None
    scales = (deviations > 1e-9) / np.maximum(deviations, 1e-9)
    correlations = covariances * scales * scales[:, None]
    among, with_outcome = correlations[:-1, :-1], correlations[:-1, -1]
    penalties = np.full(len(owners), _FIRST_PENALTY / trials)
    for _ in range(_PENALTY_ROUNDS):
        inverse = np.linalg.inv(among + np.diag(penalties))
        slopes, determined = inverse @ with_outcome, 1 - penalties * inverse.diagonal()
        explained = slopes @ among @ slopes
        noise = (1 - 2 * slopes @ with_outcome + explained) / max(trials - determined.sum(), 1)
        by_owner = noise * np.bincount(owners, determined) / (np.bincount(owners, slopes**2) + 1e-300)
        penalties = np.clip(by_owner, 1 / trials, 1e6)[owners]
    return slopes * scales[:-1] * deviations[-1] if explained >= _LEAST_EXPLAINED else None


def age_to_predict(delays: Floats, ages: Sequence[float]) -> float:
    """Returns the first of the test's `ages` with rewards to speak of, given recent rewards' `delays`.

    No prediction is needed sooner, and by then the earlier trials have rewards to learn from.
    """
    begins = np.sort(delays)[_STRAYS] if len(delays) > _STRAYS else np.inf
    return next((age for age in ages if age >= begins), ages[-1])


def sample_size(attributes: int) -> int:
    """Returns how many trials to fit: the latest final ones, or while too few are final, the oldest."""
    return min(_SAMPLE_TRIALS, _SAMPLE_VALUES // attributes)


class Predictor(Struct):
    """One metric's model, and when to fit it again. The writer and the simulator walk through the trials.

    They predict up to `room` trials and add them to `trials`, and call `review` when there is no room.
    """

    model: OutcomeModel | None = None
    trials: int = 0
    review_at: int = 0
    refit_at: int = 0
    rewarded: int = 0  # of the trials that were last fitted

    @property
    def room(self) -> int:
        return max(self.review_at - self.trials, 0)

    def review(self, rewarded: int, fit: Callable[[], OutcomeModel | None]) -> None:
        """Takes a new model from `fit`, if that is due. `rewarded` counts the sample's rewarded trials."""
        is_due = rewarded >= _REFIT_GROWTH * self.rewarded or self.trials >= self.refit_at
        if is_due and rewarded >= _LEAST_REWARDED:
            self.model, self.rewarded = fit(), rewarded
            self.refit_at = self.trials + min(self.trials, _LONGEST_STEP)
        self.review_at = self.trials + min(max(int(_REVIEW_GROWTH * self.trials), _LEAST_STEP), _LONGEST_STEP)
