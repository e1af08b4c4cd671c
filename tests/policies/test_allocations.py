import math
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whicharm.learners.floors import with_floors
from whicharm.policies import Evidence, Policy, epoch_length, indices, probability_best, propose

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TUNED, THOMPSON, UNIFORM = Policy("tuned_thompson"), Policy("thompson"), Policy("uniform")
UCB1, UCB, KL_UCB = Policy("ucb1"), Policy("ucb", horizon=20_000), Policy("kl_ucb")
INDEXED = [UCB1, UCB, KL_UCB]
LEARNING = [TUNED, THOMPSON, *INDEXED]


def each(policies):
    return pytest.mark.parametrize("policy", policies, ids=lambda policy: policy.name)


def allocate(policy, evidence, decisions):
    return with_floors(propose(policy, evidence, decisions))


def evidence(successes, trials, priors=None):
    return Evidence(np.array(successes, float), np.array(trials, float), priors and np.array(priors))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"name": "ucb"}, "exactly one"),
        ({"name": "ucb", "delta": 0.1, "horizon": 10}, "exactly one"),
        ({"name": "ucb", "delta": 1.0}, "delta"),
        ({"name": "ucb", "delta": math.nan}, "delta"),
        ({"name": "ucb", "horizon": 1}, "horizon"),
        ({"name": "thompson", "delta": 0.1}, "only ucb"),
        ({"name": "greedy"}, "greedy|one of"),
    ],
)
def test_a_wrong_policy_is_refused_whether_built_or_decoded(fields, cause):
    with pytest.raises(ValueError, match=cause):
        Policy(**fields)
    with pytest.raises(msgspec.ValidationError, match=cause):
        msgspec.convert(fields, Policy)


def test_an_epoch_is_three_percent_of_the_trials_rounded_up():
    assert [epoch_length(trials) for trials in (0, 33, 34, 100, 1e9)] == [1, 1, 2, 3, 30_000_000]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (UCB1, [0.3 + 0.959705, 0.5 + 0.319902]),  # √(2 ln 100 / N)
        (Policy("ucb", delta=math.exp(-5)), [0.3 + 1, 0.5 + 1 / 3]),
        (Policy("ucb", horizon=100), [0.3 + 1.357228, 0.5 + 0.452409]),  # √(4 ln 100 / N)
    ],
)
def test_ucb_indices_match_values_worked_by_hand(policy, expected):
    assert indices(policy, evidence([3, 45, 0], [10, 90, 0])) == pytest.approx([*expected, np.inf], abs=1e-6)


def test_kl_ucb_indices_match_values_worked_by_hand():
    # KL(0, q) = −ln(1 − q) and KL(½, q) = −½ ln(4q(1 − q)); t is 100.
    expected = [1 - 100 ** (-1 / 10), (1 + math.sqrt(1 - 100 ** (-2 / 80))) / 2, 1, np.inf]
    assert indices(KL_UCB, evidence([0, 40, 10, 0], [10, 80, 10, 0])) == pytest.approx(expected)


@each([TUNED, THOMPSON, UNIFORM])
def test_other_policies_have_no_index(policy):
    assert indices(policy, evidence([1, 2], [5, 5])) is None


@each(INDEXED)
def test_untried_variants_go_first_and_ties_split_evenly(policy):
    assert list(allocate(policy, evidence([5, 0, 0], [5, 0, 0]), 1)) == [0, 0.5, 0.5]
    assert list(allocate(policy, evidence([9, 9, 0], [50, 50, 900]), 3)) == [0.5, 0.5, 0]


@each(INDEXED)
@pytest.mark.parametrize("decisions", [1, 7, 60])
def test_a_batch_is_shared_as_if_decided_one_by_one(policy, decisions):
    rng = np.random.default_rng(decisions)
    means, start = rng.uniform(0, 0.9, (50, 4)), rng.integers(1, 200, (50, 4)).astype(float)
    trials = start.copy()
    for left in reversed(range(decisions)):
        # A fifth variant holds the decisions still to come, so that t is that of the last one.
        padded = np.column_stack([trials, np.full(50, left)])
        index = indices(policy, Evidence(np.column_stack([means * trials, np.zeros(50)]), padded))
        trials[np.arange(50), index[:, :4].argmax(-1)] += 1
    shares = allocate(policy, Evidence(means * start, start), decisions)
    np.testing.assert_allclose(shares * decisions, trials - start, atol=1e-9)


@each(INDEXED)
def test_a_huge_batch_brings_the_indices_level(policy):
    trials, means = np.array([5e8, 5e8]), np.array([0.04, 0.040001])
    after = trials + 3e7 * allocate(policy, Evidence(means * trials, trials), 30_000_000)
    assert np.ptp(indices(policy, Evidence(means * after, after))) < 1e-11


def test_thompson_uses_a_variants_own_prior_and_else_a_flat_one():
    # Beta(3, 1) beats a uniform rate with probability ¾.
    shares = allocate(THOMPSON, evidence([0, 0], [0, 0], [[3, 1], [np.nan, np.nan]]), 1)
    assert shares == pytest.approx([0.75, 0.25], abs=0.002)


def test_tuned_thompson_samples_hopeful_narrow_posteriors_and_adds_its_floor():
    counts = evidence([19, 30, 0], [499, 499, 0], [[10, 190], [10, 190], [5, 95]])
    alpha, beta = np.array([29.0, 40, 5]), np.array([670.0, 659, 95])
    hopeful = alpha * (1 + 1.7 / (1 + 50 / 150) ** 0.25 * np.sqrt(1 / alpha + 1 / beta))
    narrowing = 6 / (1 + 1 / (1 + 50 / 150))
    best = probability_best(narrowing * hopeful, narrowing * beta)
    floors = np.array([0.5, 0.5, 2]) / math.sqrt(3 * 998)
    assert allocate(TUNED, counts, 1) == pytest.approx(floors + (1 - floors.sum()) * best)


@pytest.mark.parametrize(
    ("rates", "trials", "expected"),
    [
        ([0.88, 0.8, 0.1], [1000] * 3, [2, 0.4 * 0.3 / 0.1, 0.5]),
        ([0.88] * 3, [4500, 9000, 100_000], [2, 1, 0.5]),
    ],
)
def test_the_floor_falls_with_a_variants_gap_and_trials_unless_a_verdict_is_wanted(rates, trials, expected):
    trials = np.array([4e6 - sum(trials), *trials])
    counts = evidence(trials * [0.9, *rates], trials)
    assert propose(TUNED, counts, 1).floors[1:] * 4000 == pytest.approx(expected, rel=1e-3)
    assert propose(TUNED, replace(counts, wants_verdict=True), 1).floors[1:] * 4000 == pytest.approx([2] * 3)


@pytest.mark.parametrize("trials", [10_000, 1_000_000])
def test_tuned_thompson_tries_a_variant_added_late(trials):
    assert allocate(TUNED, evidence([0.05 * trials, 4, 0], [trials, 100, 0]), 1)[2] > 1 / 3


@pytest.mark.parametrize("trials", [[30, 10], [5200, 4800], [900_000, 100_000]])
def test_tuned_thompson_evens_out_traffic_while_there_are_no_rewards(trials):
    trials = np.array(trials, float)
    for _ in range(100):
        decisions = epoch_length(trials.sum())
        trials += decisions * allocate(TUNED, evidence([0, 0], trials), decisions)
    assert trials / trials.sum() == pytest.approx(0.5, abs=0.01)


@st.composite
def any_evidence(draw):
    trials = st.integers(0, 5) | st.floats(1e-3, 1e9)
    parameter = st.floats(-2, 9).map(lambda exponent: 10**exponent)
    prior = st.just((np.nan, np.nan)) | st.tuples(parameter, parameter)
    variants = draw(st.lists(st.tuples(trials, st.floats(0, 1), prior), min_size=1, max_size=6))
    counts, rates, priors = (np.array(column, float) for column in zip(*variants, strict=True))
    return Evidence(counts * rates, counts, priors)


@each([*LEARNING, UNIFORM])
@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(counts=any_evidence(), decisions=st.integers(1, 10) | st.integers(1, 30_000_000))
def test_an_allocation_is_a_distribution_that_ignores_the_order_of_variants(policy, counts, decisions):
    shares = allocate(policy, counts, decisions)
    assert shares.min() >= 0
    assert shares.sum() == pytest.approx(1, abs=1e-12)
    backwards = Evidence(counts.successes[::-1], counts.trials[::-1], counts.priors[::-1])
    assert allocate(policy, backwards, decisions)[::-1] == pytest.approx(shares, abs=1e-4)


@each([*LEARNING, UNIFORM])
def test_many_runs_at_once_give_what_each_gives_alone(policy):
    rng = np.random.default_rng(0)
    trials = np.floor(10 ** rng.uniform(-1, 5, (3, 200, 5)))
    successes = rng.binomial(trials.astype(int), 0.1).astype(float)
    together = allocate(policy, Evidence(successes, trials), 20)
    for run in np.ndindex(3, 200):
        if run[1] % 10 == 0:
            alone = allocate(policy, Evidence(successes[run], trials[run]), 20)
            assert together[run] == pytest.approx(alone, abs=1e-6)


@each(LEARNING)
def test_each_policy_learns(policy):
    rng, rates = np.random.default_rng(0), np.array([0.3, 0.5, 0.3])
    successes, trials, total = np.zeros((20, 3)), np.zeros((20, 3)), 0
    while total < 20_000:
        decisions = epoch_length(total)
        served = rng.multinomial(decisions, allocate(policy, Evidence(successes, trials), decisions))
        successes += rng.binomial(served, rates)
        trials += served
        total += decisions
    assert trials[:, 1].min() > 0.85 * total


def test_uniform_ignores_the_evidence():
    assert list(allocate(UNIFORM, evidence([0, 900], [1000, 1000]), 1)) == [0.5, 0.5]
