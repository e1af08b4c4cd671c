"""Holds the base-rate filter, as a report shows it, to a logistic regression that shares no code with it.

Both fit log odds = a period's base rate + a variant's effect, to the same trials. The regression is by
maximum likelihood, with a free base rate for each period. Each change of weights starts a phase, which a
bandit's moves do not. So most cases hide the changes, and leave the filter to find the base rate's moves.
"""

from typing import NamedTuple

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import digamma, expit, logit, polygamma

from whicharm.history import cohorts

VARIANTS = ["control", "better", "worse"]
EFFECTS = np.array([0, 0.3, -0.2])
PERIODS, PERIOD_TRIALS = 16, 1000
PROGRESS = np.linspace(0, 1, PERIODS)
STEP = np.where(PROGRESS < 0.5, 0.15, 0.4)
# The traffic moves from the better variant to the worse, so a rising base rate flatters the worse.
GRADUAL = np.stack([np.full(PERIODS, 3), 6 - 5 * PROGRESS, 1 + 5 * PROGRESS], -1)
ABRUPT = np.where(PROGRESS[:, None] < 0.5, [2, 17, 1], [2, 1, 17])


class Case(NamedTuple):
    base_rates: np.ndarray  # by period
    weights: np.ndarray  # of the split, (periods, variants)
    # How far a log odds ratio may be from the regression's, in the regression's standard errors. The filter
    # pools periods whose base rates look alike, which makes its errors 2% smaller. Two such estimates differ
    # by √(1 − 0.98²) = 0.2 standard errors, and three times that is allowed.
    ratio_tolerance: float = 0.6
    # The range of a standard error, over the regression's. Pooling takes 2% from it. A report's posteriors
    # also hold the doubt about the mean base rate, which a ratio is free of. That added up to 5% in 24 runs.
    error_range: tuple[float, float] = (0.95, 1.06)
    has_phases: bool = False


CASES = {
    "steady": Case(np.full(PERIODS, 0.25), GRADUAL),
    "stepping": Case(STEP, GRADUAL),
    # The filter's prior takes part of each small step for noise, which leaves about a seventh of the pooled
    # counts' bias: 0.5 to 0.7 standard errors over eight seeds.
    "rising": Case(0.15 + 0.3 * PROGRESS, GRADUAL, ratio_tolerance=1),
    "rising, in phases": Case(0.15 + 0.3 * PROGRESS, GRADUAL, has_phases=True),
    # Few trials tell the size of this step, so the doubt about the mean base rate adds up to 30%. A filter
    # that took the step as known would have errors 16% too small.
    "stepping with the traffic": Case(STEP, ABRUPT, error_range=(0.95, 1.35)),
}


def play(service, case):
    """Plays the periods over HTTP, and returns their successes and trials, each (periods, variants)."""
    rng = np.random.default_rng(0)
    successes, trials = np.zeros((2, PERIODS, len(VARIANTS)))
    service.create(variants=VARIANTS, policy="uniform", window_seconds=60)
    for period, (base_rate, weights) in enumerate(zip(case.base_rates, case.weights.tolist(), strict=True)):
        service.patch(variants=[{"name": n, "weight": w} for n, w in zip(VARIANTS, weights, strict=True)])
        decisions = service.choose_many(PERIOD_TRIALS)
        served = np.array([VARIANTS.index(decision["variant"]) for decision in decisions])
        won = rng.random(PERIOD_TRIALS) < expit(logit(base_rate) + EFFECTS[served])
        service.reward_many([decisions[place] for place in np.flatnonzero(won)])
        successes[period], trials[period] = np.bincount(served, won), np.bincount(served)
        service.clock.advance(600)
        service.drain()
    return successes, trials


def reported(service):
    """Returns the report's log odds ratios to the control, and their standard errors."""
    alpha, beta = np.array([[each["alpha"], each["beta"]] for each in service.column("posterior")]).T
    # The mean and the variance of the log odds under a Beta distribution.
    log_odds, variances = digamma(alpha) - digamma(beta), polygamma(1, alpha) + polygamma(1, beta)
    return log_odds[1:] - log_odds[0], np.sqrt(variances[1:] + variances[0])


def regression(successes, trials):
    """Returns the maximum-likelihood log odds ratios to the control, and their standard errors."""
    periods, variants = trials.shape
    period, variant = np.indices(trials.shape).reshape(2, -1)
    design = np.hstack([np.eye(periods)[period], np.eye(variants)[variant, 1:]])
    successes, trials = successes.ravel(), trials.ravel()

    def loss(weights):
        log_odds = design @ weights
        return trials @ np.logaddexp(0, log_odds) - successes @ log_odds

    def gradient(weights):
        return design.T @ (trials * expit(design @ weights) - successes)

    def information(weights):
        rates = expit(design @ weights)
        return design.T * (trials * rates * (1 - rates)) @ design

    fit = minimize(loss, np.zeros(design.shape[1]), jac=gradient, hess=information, method="Newton-CG")
    assert np.abs(gradient(fit.x)).max() < 0.01  # in successes
    return fit.x[periods:], np.sqrt(np.diag(np.linalg.inv(information(fit.x))))[periods:]


def pooled(successes, trials):
    """Returns what the plain counts say: the regression with one base rate for all the periods."""
    return regression(successes.sum(0, keepdims=True), trials.sum(0, keepdims=True))


def agrees(estimate, reference, case):
    ratios, errors = estimate
    reference_ratios, reference_errors = reference
    is_near = np.abs(ratios - reference_ratios) <= case.ratio_tolerance * reference_errors
    low, high = case.error_range
    is_as_sure = (low * reference_errors <= errors) & (errors <= high * reference_errors)
    return is_near.all() and is_as_sure.all()


@pytest.mark.parametrize("drift", CASES)
def test_the_report_agrees_with_a_regression_and_pooled_counts_do_so_only_on_a_steady_rate(
    service, monkeypatch, drift
):
    case = CASES[drift]
    if not case.has_phases:
        monkeypatch.setattr(cohorts, "split_changes_ms", lambda *_: [])
    counts = play(service, case)
    reference = regression(*counts)
    ratios, errors = reference
    assert np.all(np.abs(ratios - EFFECTS[1:]) < 3 * errors)  # the regression itself is right
    assert agrees(reported(service), reference, case)
    assert agrees(pooled(*counts), reference, case) == (drift == "steady")
    if drift != "steady":
        assert np.all(np.abs(pooled(*counts)[0] - ratios) > 4 * errors)
