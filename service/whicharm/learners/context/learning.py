"""Fits a model to the latest trials, and says when the next fit is due."""

import math

import numpy as np
from scipy.special import expit, logit

from whicharm.learners.context.design import Design, served_log_odds
from whicharm.learners.context.encoding import Encoder
from whicharm.learners.context.fitting import Likelihood, WeightsPosterior
from whicharm.learners.context.model import Model
from whicharm.learners.context.observations import Contexts, Observations
from whicharm.learners.context.priors import Priors
from whicharm.policies import Floats
from whicharm.stats.sums import Packed

# A fit reads no more than the latest this many trials, so its cost stops growing.
MAX_TRIALS = 200_000
# A refit is due when the trials have grown by this share, within these bounds.
GROWTH = 0.05
MIN_STEP = 32
MAX_STEP = MAX_TRIALS // 10

# Newton's method moves no row's log odds further than this in a pass, and stops once the mean move is small.
MAX_MOVE = 2.0
SETTLED_MOVE = 0.15
MAX_PASSES = 12
MAX_LOG_ODDS = 20.0
# With no earlier priors to go on from, they are renewed this many times in each pass.
COLD_RENEWALS = 3
# The variants' mean rewards are averaged over every row up to this many, and then over one in eight.
_RATE_ROWS = 1024


def next_fit(trials: int) -> int:
    """Returns the trial count at which to fit again, given the count at the last fit."""
    return trials + min(max(MIN_STEP, math.ceil(GROWTH * trials)), MAX_STEP)


def fit(
    observations: Observations, variants: int, features: int, previous: Model | None, forget: bool = False
) -> Model:
    """Fits the context model to these trials, starting from `previous`, which must have the same features.

    `forget` relearns the encoder, so that no erased feature value is carried over from `previous`.
    """
    contexts = Contexts.of(observations.contexts, features)
    trials = observations.earlier + len(contexts)
    if previous is not None and not forget and _keeps_encoder(previous, trials, variants):
        encoder, encoded_at = previous.encoder, previous.encoded_at
    else:
        encoder, encoded_at = Encoder.learn(contexts, variants), trials
    design = Design(observations, contexts, encoder, variants)
    counted = float(design.trials.sum())
    successes = min(max(float(design.successes.sum()), 0), counted)
    pooled = (successes + 0.5) / (counted + 1)
    if previous is None:
        priors, start = Priors.initial(features), np.full(len(contexts), logit(pooled))
    else:
        priors, start = previous.priors, _predicted(previous, design, observations.earlier)
    is_cold = previous is None or trials > 2 * next_fit(previous.trials)
    posterior, priors = _settle(design, start, pooled, variants, priors, COLD_RENEWALS if is_cold else 0)
    weights, weight = posterior.weights, float(design.weights.sum())
    traffic = np.bincount(design.variants, design.weights, variants + 1) / max(weight, 1e-300)
    (rates, variances), scale = _rates(design, posterior)[:, :-1], observations.scale
    return Model(
        trials,
        encoder,
        encoded_at,
        priors,
        Packed.of(weights[:, : encoder.width]),
        Packed.of(posterior.contrast_covariances(traffic)[:, *np.triu_indices(encoder.width)]),
        Packed.of((scale.excess(rates), variances * scale.span**2)),
        (observations.earlier + design.period_starts).tolist(),
        (weights[0, design.time_span] @ design.steps).tolist(),
        weight,
        min(successes, counted - successes),
        math.sqrt(pooled * (1 - pooled) * (weight + 1) / (counted + 1)),
    )


def _keeps_encoder(previous: Model, trials: int, variants: int) -> bool:
    """Returns whether to reuse the previous model's encoder.

    It is reused if the number of variants is the same, and some trials have come since it was learned, but
    fewer than a third of `min(trials, MAX_TRIALS)`.
    """
    new_rows = trials - previous.encoded_at
    return previous.variants == variants and 0 < new_rows < min(trials, MAX_TRIALS) / 3


def _predicted(previous: Model, design: Design, earlier: int) -> Floats:
    """Returns each row's log odds under the previous model. `earlier` trials came before the first row."""
    encoder = previous.encoder
    levels = design.levels if encoder is design.encoder else encoder.levels(design.contexts)
    log_odds = served_log_odds(
        encoder, levels, np.minimum(design.variants, previous.variants), previous.weights
    )
    ends = np.clip(np.array(previous.period_starts) - earlier, 0, len(log_odds))
    log_odds += np.repeat(previous.period_effects, np.diff([0, *ends, len(log_odds)]))
    return log_odds


def _settle(
    design: Design, log_odds: Floats, pooled: float, variants: int, priors: Priors, renewals: int
) -> tuple[WeightsPosterior, Priors]:
    """Finds the posterior by Newton's method, starting at `log_odds`. Returns it and the updated priors.

    The priors are updated `renewals` times in each of the first three passes, or once in all if that is 0.
    `pooled`, the rate of all rows, only sets a lower bound on each row's curvature.
    """
    log_odds = np.clip(log_odds, -MAX_LOG_ODDS, MAX_LOG_ODDS)
    for done in range(MAX_PASSES):
        likelihood = Likelihood.near(design, log_odds, pooled, variants + 1)
        posterior = WeightsPosterior.of(likelihood, *priors.by_column(design))
        for _ in range(renewals if done < 3 and renewals else done == 0):
            priors = priors.renewed(design, posterior)
            posterior = WeightsPosterior.of(likelihood, *priors.by_column(design))
        wanted = np.clip(design.log_odds(posterior.weights), -MAX_LOG_ODDS, MAX_LOG_ODDS)
        moves = np.clip(wanted - log_odds, -MAX_MOVE, MAX_MOVE)
        # By the root mean square, so that a few rows that are far off count too.
        if moves**2 @ design.weights <= SETTLED_MOVE**2 * design.weights.sum() and (done or not renewals):
            break
        log_odds += moves
    return posterior, priors


def _rates(design: Design, posterior: WeightsPosterior) -> Floats:
    """Returns each variant's predicted mean reward over a sample of the rows, and that mean's variance.

    The result is (2, K + 1), and its last column is for a variant added later.
    """
    count = len(design.weights)
    if count:
        size = min(count, max(_RATE_ROWS, count // 8))
        rows = np.sort(np.random.default_rng(0).choice(count, size, replace=False, shuffle=False))
        columns, shares = design.columns(rows), design.weights[rows] + 1e-12
    else:
        size, columns, shares = 1, np.eye(design.width, 1), np.ones(1)
    shares /= shares.sum()
    by_row = expit(np.clip(posterior.weights @ columns, -MAX_LOG_ODDS, MAX_LOG_ODDS))
    rates = by_row @ shares
    sampling = (by_row - rates[:, None]) ** 2 @ shares**2 * (1 - size / max(count, 1))
    variances = posterior.variances(by_row * (1 - by_row) * shares @ columns.T) + sampling
    # No quantity between 0 and 1 varies more than this, whatever the linear approximation says.
    return np.array([rates, np.minimum(variances, rates * (1 - rates))])
