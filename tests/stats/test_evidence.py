import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whicharm.learners.config import LearnerConfig
from whicharm.learners.learner import ALL_STRATA, Knowledge
from whicharm.learners.rates.learner import RatesLearner
from whicharm.learners.snapshot import Reading
from whicharm.model.definition import Variant
from whicharm.model.roster import Roster
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import simulate
from whicharm.policies import Policy
from whicharm.stats import delay
from whicharm.stats.cohorts import Cohorts, Update, encode_updates
from whicharm.stats.offers import MAX_OFFERS, Offers
from whicharm.stats.sums import Sums

DEFAULT = Policy("tuned_thompson")


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.lists(st.integers(-2000, 10**9), min_size=1, max_size=30), min_size=1, max_size=20))
def test_cohorts_lose_no_trial_and_stay_few_and_in_order(batches):
    cohorts, now_ms = Cohorts((1, 2)), 1.8e12
    for gaps in batches:
        times = now_ms + np.cumsum(gaps)
        now_ms = max(now_ms, times.max())
        updates = (Update(int(at), offer=0, stratum=0, variant=1, trials=3) for at in times)
        cohorts.fold(encode_updates(updates), Roster({0: Variant("a"), 1: Variant("b")}, 0, 2), now_ms)
        cohorts = Cohorts.from_bytes(cohorts.to_bytes(), (1, 2))
    assert cohorts.totals().trials[0].tolist() == [0, 3 * sum(map(len, batches))]
    assert (np.diff(cohorts.starts_ms) > 0).all()
    assert len(cohorts.starts_ms) < 200
    assert 0 < cohorts.weigh(now_ms, 1e9, None).periods.trials.sum() <= 3 * sum(map(len, batches)) + 1e-6


def test_an_offer_keeps_its_number_and_one_too_many_counts_as_the_most_similar():
    offers, masks = Offers((1, 8)), [np.unpackbits(np.uint8(n)) > 0 for n in range(1, MAX_OFFERS + 1)]
    assert [offers.number(mask) for mask in masks] == list(range(MAX_OFFERS))
    wider = Offers((1, 9), offers.to_text())
    assert wider.number(np.append(masks[6], False)) == wider.number(np.append(masks[6], True)) == 6
    assert len(wider) == MAX_OFFERS


def test_the_curve_of_a_young_experiment_is_not_biased_towards_short_delays():
    rng, cohorts, mean_ms, now_ms = np.random.default_rng(0), Cohorts((1, 1)), 3e5, 1e6
    times = np.linspace(0, now_ms, 20_000)
    cohorts.open(times, np.ones(len(times)), now_ms)
    np.add.at(cohorts.sums.trials[:, 0, 0, 0], cohorts.index_of(times), 1)
    delays = rng.exponential(mean_ms, len(times))
    np.add.at(cohorts.counted_delays, delay.bucket_of(delays[times + delays <= now_ms]), 1)
    ages_ms, shares = cohorts.curve(now_ms)
    assert shares == pytest.approx(np.expm1(-ages_ms / mean_ms) / np.expm1(-now_ms / mean_ms), abs=0.03)


def seen(policy, sums):
    learner = RatesLearner(LearnerConfig(policy), Knowledge(readings=[Reading(0, Sums(*sums))]))
    return learner.evidence(ALL_STRATA, np.ones(2, bool))


def test_binary_rewards_are_not_scaled_and_index_policies_never_are():
    binary = np.array([[[1000.0, 1000]], [[30, 50]], [[30, 50]]]) * 100
    revenue = binary * np.array([1, 0.1, 0.01])[:, None, None]
    assert seen(DEFAULT, binary).trials[0] == pytest.approx([100_000] * 2, rel=1e-3)
    assert seen(DEFAULT, revenue).successes[0] == pytest.approx([3000, 5000], rel=0.05)
    assert seen(Policy("ucb1"), revenue).trials.tolist() == [[100_000] * 2]


def test_segments_that_cancel_out_name_no_overall_winner():
    scenario = Scenario(np.array([[[0.29, 0.05], *[[0.05, 0.13]] * 3]]), 20_000)
    assert (
        simulate(scenario, LearnerConfig(DEFAULT, "decide"), 100, np.random.default_rng(0)).wrong.mean()
        <= 0.05
    )


def test_a_half_life_recovers_from_a_swap():
    fading, lasting = (
        simulate(
            Scenario(np.array([[0.06, 0.04]]), 200_000, "swap", half_life=each),
            LearnerConfig(DEFAULT),
            30,
            np.random.default_rng(0),
            analyse=False,
        ).regret.mean()
        for each in (0.05, None)
    )
    assert fading < lasting / 4
