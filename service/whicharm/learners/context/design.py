"""The regression's design matrix: each trial's encoded context, and columns for the base rate."""

from collections.abc import Iterator

import numpy as np

from whicharm.learners.context.encoding import Encoder
from whicharm.learners.context.observations import Contexts, Observations
from whicharm.policies import Floats
from whicharm.stats.beta import trial_worth
from whicharm.stats.scale import Scale
from whicharm.stats.sums import Counts, Ints, Sums

# The base rate may take a step between any two of this many periods of equal weight.
PERIODS = 16
# It takes a free step at each of the latest this many changes to the definition that moved traffic.
CHANGES = 16
# The commonest offers each have a base rate, and the rest share one.
OFFERS = 16
# Rewards that hardly vary would otherwise make the equations ill-conditioned.
MAX_WORTH = 1000.0
# Columns are built for this many rows at a time, so that they stay in the processor's cache.
BLOCK_ROWS = 1024


class Design:
    """Builds the design matrix on demand. A row is a trial; columns are for features, periods, then offers.

    Period and offer columns have the same weights for all `count` variants, so they only move the base rate.
    """

    def __init__(self, observations: Observations, contexts: Contexts, encoder: Encoder, count: int) -> None:
        self.encoder, self.contexts = encoder, contexts
        self.variants = np.asarray(observations.variants, np.intp)
        self.weights, events = observations.weights, observations.events
        successes = observations.scale.outcomes(self.weights, np.asarray(observations.total, float)).successes
        worth = _worth(self.variants, self.weights, successes, events, count)[self.variants]
        self.trials, self.successes = self.weights * worth, successes * worth
        self.levels = encoder.levels(contexts)
        passed = self.weights.cumsum() - self.weights
        walk = (passed / max(self.weights.sum(), 1e-300) * PERIODS).searchsorted(np.arange(1, PERIODS))
        changes = sorted({row for row in observations.phase_starts if 0 < row < len(passed)})[-CHANGES:]
        step_rows = np.array([*walk, *changes], np.intp)
        self.period_starts = np.sort(step_rows)  # the first row of each period but the first
        self.periods = self.period_starts.searchsorted(np.arange(len(passed)), "right")
        self.offers = _ranked(np.asarray(observations.offers))
        # Independent steps make a random walk. All are 0 in the last period, which is the present.
        self.steps = np.tri(len(step_rows), len(step_rows) + 1)[step_rows.argsort(kind="stable").argsort()]
        offers = np.bincount(self.offers) / max(len(self.offers), 1)
        self._offer_table = (np.eye(len(offers)) - offers[:, None])[: len(offers) if len(offers) > 1 else 0]
        self.time_span = slice(encoder.width, encoder.width + len(self.steps))
        self.walk_span = slice(encoder.width, encoder.width + len(walk))  # the rest are the changes' steps
        self.offer_span = slice(self.time_span.stop, self.time_span.stop + len(self._offer_table))
        self.width = self.offer_span.stop
        self._rows = [np.flatnonzero(self.variants == variant) for variant in range(count)]

    def columns(self, rows: Ints) -> Floats:
        """Returns these trials' part of the design matrix, transposed: (columns, rows)."""
        columns = np.empty((self.width, len(rows)))
        self.encoder.fill(columns, self.levels.take(rows, 1))
        self.steps.take(self.periods[rows], 1, columns[self.time_span], "clip")
        self._offer_table.take(self.offers[rows], 1, columns[self.offer_span], "clip")
        return columns

    def blocks(self) -> Iterator[tuple[int, Ints]]:
        """Yields (variant, row indices) in small blocks that cover all rows. A block has only one variant."""
        for variant, rows in enumerate(self._rows):
            for start in range(0, len(rows), BLOCK_ROWS):
                yield variant, rows[start : start + BLOCK_ROWS]

    def log_odds(self, weights: Floats) -> Floats:
        """Returns each row's log odds for the variant that it got, given weights (K, columns)."""
        by_period = weights[0, self.time_span] @ self.steps
        by_offer = weights[0, self.offer_span] @ self._offer_table
        by_context = served_log_odds(self.encoder, self.levels, self.variants, weights)
        log_odds: Floats = by_context + by_period[self.periods] + by_offer[self.offers]
        return log_odds


def served_log_odds(encoder: Encoder, levels: Ints, variants: Ints, weights: Floats) -> Floats:
    """Returns each row's log odds for the variant that it got, without the effects of period and offer."""
    log_odds: Floats = weights[:, 0][variants]
    for feature, span, own in zip(encoder.features, encoder.spans, levels, strict=True):
        log_odds += (weights[:, span] @ feature.table).take(variants * len(feature.shares) + own)
    return log_odds


def _worth(variants: Ints, trials: Floats, successes: Floats, events: Floats | None, count: int) -> Floats:
    """Returns, for each of `count` variants, how many 0-or-1 trials one trial is worth, up to `MAX_WORTH`.

    If there are `events`, then `trials` counts those, and the result is the worth of one.
    """

    def by_variant(*columns: Floats) -> list[Floats]:
        return [np.bincount(variants, each, count)[None].astype(float) for each in columns]

    # A reward is taken as its share of the row's weight, so that a decayed or early 1 is still a 1.
    rewards = np.clip(successes, 0, trials) / np.maximum(trials, 1e-300)
    squares = successes * np.where(trials > 0, rewards, 1)
    if events is None:
        sums, size = Sums(*by_variant(trials, successes, squares)), np.ones(1)
    else:
        rows = trials / np.maximum(events, 1)
        columns = rows, rows, successes, squares * events, trials, successes * events, trials * events
        sums, size = Counts(*by_variant(*columns)).independent_events()
    worth: Floats = np.minimum(trial_worth(Scale().sums(sums)), MAX_WORTH) / size
    return worth.ravel()


def _ranked(offers: Ints) -> Ints:
    """Renumbers the offers by how common they are, from 0. All past the first `OFFERS` share a number."""
    if not len(offers) or offers.min() == offers.max():
        return np.zeros(len(offers), np.intp)
    _, which, counts = np.unique(offers, return_inverse=True, return_counts=True)
    return np.minimum(np.argsort(np.argsort(-counts, kind="stable")), OFFERS)[which]
