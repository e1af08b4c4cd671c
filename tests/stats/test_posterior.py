"""The one posterior: the base rate's filter, offers, segments and the prior."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.report_scores import play_and_score
from whicharm.learners.config import LearnerConfig
from whicharm.learners.learner import AllocationRequest, Estimate
from whicharm.learners.rates.posterior import borrow, over_segments
from whicharm.offline.rehearsal import Rehearsal
from whicharm.offline.simulation.rates import RatesWorld
from whicharm.offline.simulation.scenario import Scenario
from whicharm.policies import Policy
from whicharm.stats.beta import Beta
from whicharm.stats.scale import Scale
from whicharm.stats.sums import Sums

DEFAULT = Policy("tuned_thompson")


def counts(successes, trials):
    successes, trials = np.broadcast_arrays(np.array(successes, float), np.array(trials, float))
    return Beta(successes, trials - successes)


def after(periods, **fields):
    """Returns a report's learner after periods of (trials, successes). No trials means not on offer."""
    service, now = Rehearsal((1, 1, len(periods[0][0])), LearnerConfig(DEFAULT, **fields)), 0
    for period in periods:
        trials, successes = np.array(period, float)[:, None, None]
        service.add_trials(now, trials.ravel() > 0, Sums(trials, successes, successes), successes.sum())
        now += trials.sum() + 1
    return service.learner(now, for_report=True)


def expected(*stretches):
    """Returns periods with no noise, from stretches of (periods, trials, rates)."""
    return [(trials, np.multiply(trials, rates)) for times, trials, rates in stretches for _ in range(times)]


def rates_after(periods):
    return after(periods).posterior.rates.ravel()


def test_on_steady_rates_it_is_the_counts_and_the_prior():
    learner = after(expected((50, [500, 500], [0.04, 0.05]), (50, [100, 900], [0.04, 0.05])))
    own = learner.posterior.plus(learner.prior.times(-1))
    assert np.ravel(own.rates) == pytest.approx([0.04, 0.05], rel=0.005)
    assert np.ravel(own.trials) == pytest.approx([30_000, 70_000], rel=0.05)


@pytest.mark.parametrize("flipped", [False, True], ids=["rare successes", "rare failures"])
def test_a_variant_that_collects_the_good_hours_gains_nothing_by_them(flipped):
    periods = expected((40, [500, 500], [0.04, 0.05]), (60, [950, 50], [0.08, 0.10]))
    if flipped:
        periods = [(trials, trials - successes) for trials, successes in periods]
    rates = rates_after(periods)
    assert (1 - rates if flipped else rates) == pytest.approx([0.064, 0.08], rel=0.05)


def test_a_variant_that_is_offered_only_to_keen_visitors_gains_nothing_by_them():
    periods = expected((1, [500, 500, 0], [0.02, 0.02, 0]), (1, [100, 100, 800], [0.1, 0.1, 0.08])) * 50
    assert rates_after(periods) == pytest.approx([0.06, 0.06, 0.048], rel=0.05)


def test_offers_to_like_visitors_are_pooled():
    alone = expected((1, [1000, 0], [0.04, 0]), (1, [0, 1000], [0, 0.05]), (1, [500, 500], [0.04, 0.05])) * 40
    assert after(alone).posterior.trials.min() > 30_000  # side by side there are only 20,000


def test_a_users_prior_takes_the_place_of_the_learned_one():
    periods = expected((5, [100, 100], [0.1, 0.1]))
    posterior = after(periods, priors=np.array([[300, 200], [np.nan, np.nan]])).posterior
    assert np.ravel(posterior.rates) == pytest.approx([0.35, 0.1], rel=0.03)


def test_the_prior_is_as_strong_as_the_variants_are_alike():
    rng = np.random.default_rng(0)
    alike, apart = (
        counts(rng.binomial(100, rng.beta(strength, 9 * strength, 500)), 100).learned_prior()
        for strength in (100, 2)
    )
    assert (alike.successes[0] > 40, apart.successes[0]) == (True, pytest.approx(2, rel=0.25))
    assert [alike.rates[0], apart.rates[0]] == pytest.approx([0.1, 0.1], rel=0.1)


def test_segments_borrow_all_where_they_agree_and_next_to_nothing_where_they_differ():
    assert borrow(counts([[200, 300], [200, 300]], 5000)).trials == pytest.approx(np.full((2, 2), 10_000))
    assert borrow(counts([[100, 600], [600, 100]], 5000)).trials.max() < 5100


def test_segments_with_their_own_base_rates_still_share_what_they_know_of_the_variants():
    own = counts([[400, 500, 400], [400, 500, 400], [2, 0, 400]], [[5000] * 3, [5000] * 3, [100, 10, 20_000]])
    assert borrow(own).rates[2] == pytest.approx([0.02, 0.025, 0.02], rel=0.1)


def test_over_all_segments_each_counts_by_its_size_and_borrowed_counts_count_once():
    own, nothing = counts([[50, 540], [270, 2]], [[100, 900], [900, 100]]), Beta(*np.zeros((2, 2, 2)))
    assert over_segments(own, own, nothing, np.array([7.0, 7])).rates == pytest.approx([0.4, 0.31])
    pooled = own.sum(-2).plus(nothing)
    assert over_segments(pooled, own, nothing, np.array([7.0, 7])).trials == pytest.approx([1000, 1000])


cell = st.tuples(st.sampled_from([0, 1, 7, 1000, 10**9]), st.sampled_from([0, 0.001, 0.5, 1]))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.lists(cell, min_size=3, max_size=3), min_size=1, max_size=8))
@example(
    [[(10**9, 0.001), (10**9, 0), (1, 0)], [(10**9, 0), (7, 1), (10**9, 1)], [(10**9, 1), (1, 0), (10**9, 1)]]
)
def test_any_history_gives_a_proper_posterior_and_allocation(periods):
    learner = after([([n for n, _ in each], [round(n * rate) for n, rate in each]) for each in periods])
    low, high = learner.posterior.interval
    assert (np.array(learner.posterior) > 0).all()
    assert ((low >= 0) & (low <= high) & (high <= 1)).all()
    allocation = learner.allocate(AllocationRequest(np.ones(3, bool))).shares
    assert (allocation.sum(), allocation.min() > 0) == (pytest.approx(1), True)


def played(scenario, runs, policy=DEFAULT):
    world = RatesWorld(replace(scenario, window=1), LearnerConfig(policy), runs, np.random.default_rng(0))
    results, report = play_and_score(world, analyse=False)
    return report, results.regret


def test_a_step_in_the_base_rate_neither_locks_the_policy_nor_misleads_the_report():
    scenario = Scenario(np.array([[0.05, 0.04, 0.04, 0.04]]), 100_000, "step")
    (report, regret), (_, textbook) = played(scenario, 200), played(scenario, 200, Policy("thompson"))
    assert regret.mean() < 0.6 * textbook.mean()
    assert np.quantile(regret, 0.95) < 450 < np.quantile(textbook, 0.95)
    assert (report.probability_best < 0.01).mean() <= 0.02
    assert min(report.interval_covers.mean(), (regret <= report.at_most).mean()) >= 0.92


def test_a_hopeless_variant_keeps_a_lower_floor():
    report, regret = played(Scenario(np.array([[0.9, 0.8]]), 10_000), 300)
    assert regret.mean() < 22
    assert (regret <= report.at_most).mean() >= 0.92


def test_the_regret_estimate_holds_with_hundreds_of_barely_tried_variants():
    report, regret = played(Scenario(np.linspace(0.01, 0.3, 300)[None], 6000), 3)
    assert 1 / 1.5 < report.regret.mean() / regret.mean() < 1.5


def test_a_rate_that_rounds_to_one_keeps_its_variance():
    """Amounts that hardly vary are worth very many trials each."""
    own, nothing = Beta(np.array([[1e17, 2.0]]), np.array([[2.0, 1e17]])), Beta(*np.zeros((2, 1, 2)))
    overall, both = over_segments(own, own, nothing, np.ones(1)), np.ones(2, bool)
    assert overall.rarer == pytest.approx([2, 2])
    variances = Estimate(overall, Scale(), both, both, np.array([np.nan])).variances
    assert variances * 1e34 == pytest.approx([2, 2])
