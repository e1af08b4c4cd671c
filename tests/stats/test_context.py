import numpy as np
import pytest
from scipy.special import expit, logit

from whicharm.learners.config import LearnerConfig
from whicharm.learners.context.design import Design
from whicharm.learners.context.encoding import Encoder
from whicharm.learners.context.fitting import Likelihood, WeightsPosterior
from whicharm.learners.context.learner import ContextLearner
from whicharm.learners.context.learning import MAX_TRIALS, fit, next_fit
from whicharm.learners.context.model import Model
from whicharm.learners.context.observations import Contexts, Observations
from whicharm.learners.context.priors import Priors
from whicharm.learners.floors import with_floors
from whicharm.learners.learner import AllocationRequest, Knowledge
from whicharm.policies import Policy

DEVICES = ["phone", "desktop", "tablet"]


def observed(contexts, variants, rewards, trials=None, offers=None, earlier=0):
    count = len(variants)
    trials, offers = (
        np.ones(count) if trials is None else trials,
        np.zeros(count, int) if offers is None else offers,
    )
    return Observations(contexts, variants, trials, np.asarray(rewards, float), offers, earlier)


def shoppers(count, seed, lift=0.15):
    """Each device has its own best variant, and the basket moves only the base rate."""
    rng = np.random.default_rng(seed)
    devices, variants, sizes = *rng.integers(3, size=(2, count)), rng.normal(size=count)
    means = expit(logit(0.1 + lift * (devices[:, None] == np.arange(3))) + 0.5 * sizes[:, None])
    contexts = [(DEVICES[device], float(np.exp(size))) for device, size in zip(devices, sizes, strict=True)]
    return observed(contexts, variants, rng.random(count) < means[np.arange(count), variants]), means


def allocate(model, contexts, variants=None, minimum=0.0):
    offered = np.ones((len(contexts), variants or model.variants), bool)
    return with_floors(model.propose(contexts, offered), minimum)


def findings(model):
    return model.findings([f"feature {at}" for at in range(len(model.encoder.features))], "abcdefgh")


@pytest.fixture(scope="module")
def model():
    return fit(shoppers(6000, 0)[0], 3, 2, None)


def test_each_device_gets_its_own_variant(model):
    assert (allocate(model, [(device, 1.0) for device in DEVICES]).diagonal() > 0.95).all()


def test_only_a_feature_that_changes_the_winner_matters(model):
    device, basket = findings(model)
    assert device.matters > 0.99
    assert basket.matters < 0.1
    assert {group.values: group.variant for group in device.groups} == dict(zip(DEVICES, "abc", strict=True))
    assert sum(group.share for group in device.groups) == pytest.approx(1)


def test_findings_do_not_depend_on_which_eigenvectors_the_processor_gives(monkeypatch):
    model, eigh = fit(shoppers(600, 0)[0], 3, 2, None), np.linalg.eigh
    usual = findings(model)
    assert any(0.01 < each.matters < 0.99 for each in usual)
    monkeypatch.setattr(np.linalg, "eigh", lambda matrices: (eigh(matrices)[0], -eigh(matrices)[1]))
    assert findings(model) == usual


def test_a_feature_that_only_widens_the_winners_lead_does_not_matter():
    rng = np.random.default_rng(0)
    members, variants = rng.integers(2, size=(2, 8000))
    rewards = rng.random(8000) < 0.1 + variants * (0.1 + 0.4 * members)
    model = fit(observed([(bool(member),) for member in members], variants, rewards), 2, 1, None)
    assert model.priors.chances[0] > 0.99
    assert findings(model)[0].matters < 0.05


def test_neighbouring_ranges_are_merged_and_named():
    rng = np.random.default_rng(0)
    ages, variants = rng.integers(20, 80, 8000), rng.integers(2, size=8000)
    rewards = rng.random(8000) < np.where((ages >= 50) == variants, 0.5, 0.1)
    (finding,) = findings(fit(observed([(int(age),) for age in ages], variants, rewards), 2, 1, None))
    young, old = finding.groups
    cut = int(young.values.removeprefix("under "))
    assert 48 <= cut <= int(old.values.removesuffix(" or more")) <= 52
    assert (young.variant, old.variant) == ("a", "b")


def test_values_for_which_the_variants_tie_are_not_said_to_suit_one():
    rng = np.random.default_rng(0)
    towns, variants = rng.integers(7, size=8000), rng.integers(4, size=8000)
    rewards = rng.random(8000) < np.where(variants == 0, np.where(towns == 0, 0.6, 0.05), 0.2)
    (finding,) = findings(fit(observed([(f"town {town}",) for town in towns], variants, rewards), 4, 1, None))
    assert finding.matters > 0.95 and len(finding.groups) <= 3
    assert ("town 0", "a") in [(group.values, group.variant) for group in finding.groups]


def test_many_values_are_grouped_by_their_variant():
    rng = np.random.default_rng(0)
    towns, variants = rng.integers(12, size=8000), rng.integers(2, size=8000)
    rewards = rng.random(8000) < np.where((towns == 0) == variants, 0.6, 0.1)
    (finding,) = findings(fit(observed([(f"town {town}",) for town in towns], variants, rewards), 2, 1, None))
    by_variant = {group.variant: group.values for group in finding.groups}
    assert by_variant["b"] == "town 0"
    assert by_variant["a"].endswith(" and 8 more")


def test_with_no_trials_the_split_is_even():
    empty = fit(observed([], [], []), 4, 1, None)
    assert allocate(empty, [("phone",)]) == pytest.approx(np.full((1, 4), 0.25))


def test_the_floor_and_the_offer_are_kept(model):
    offered = np.array([[True, True, True], [False, True, True], [False, False, True]])
    learner = ContextLearner(LearnerConfig(Policy("tuned_thompson"), min_share=0.2), Knowledge(model=model))
    shares = learner.allocate(AllocationRequest(offered, contexts=[("phone", 1.0)] * 3)).shares
    assert (np.isnan(shares) == ~offered).all()
    assert np.nansum(shares, 1) == pytest.approx(1)
    assert shares[0, 1] == pytest.approx(0.2, abs=1e-3)
    assert allocate(model, [("phone", 1.0)])[0, 2] >= 0.5 / np.sqrt(3 * 6001)


def test_a_variant_added_since_is_tried_and_then_fitted(model):
    assert allocate(model, [("phone", 1.0)], variants=4)[0, 3] > 0.1
    wider = fit(shoppers(6600, 0)[0], 4, 2, model)
    assert wider.rate_variances[3] > 10 * wider.rate_variances[0]


def test_a_model_read_back_decides_the_same(model):
    contexts, copy = shoppers(50, 1)[0].contexts, Model.from_bytes(model.to_bytes())
    assert (allocate(copy, contexts) == allocate(model, contexts)).all()
    assert (copy.trials, findings(copy)) == (6000, findings(model))


def test_a_fit_from_nothing_agrees_with_a_chain_of_refits():
    whole, chained, done = shoppers(6000, 2, lift=0.08)[0], None, 0
    while done < 6000:
        done = min(next_fit(done), 6000)
        chained = fit(Observations(*(column[:done] for column in whole[:5])), 3, 2, chained)
    rebuilt, contexts = fit(whole, 3, 2, None), whole.contexts[:200]
    assert np.abs(allocate(rebuilt, contexts) - allocate(chained, contexts)).mean() < 0.02


def test_refits_come_at_a_steady_pace_once_the_window_is_full():
    assert next_fit(0) > 0
    assert next_fit(10**6) - 10**6 == next_fit(10**7) - 10**7 < MAX_TRIALS


def test_the_posterior_is_that_of_the_whole_system_of_equations():
    observations = shoppers(500, 0)[0]._replace(offers=np.arange(500) % 2)
    contexts = Contexts.of(observations.contexts, 2)
    design = Design(observations, contexts, Encoder.learn(contexts, 3), 3)
    likelihood = Likelihood.near(design, np.full(500, -1.5), 0.15, 3)
    shared, own = Priors.initial(2).by_column(design)
    posterior = WeightsPosterior.of(likelihood, shared, own)
    # Each map takes (b, u₀, u₁, u₂) to one variant's weights.
    maps = [
        np.hstack([np.eye(len(shared)), np.kron(one, np.eye(len(shared), len(own)))]) for one in np.eye(3)
    ]
    precision = sum(
        each.T @ curvature @ each for each, curvature in zip(maps, likelihood.curvature, strict=True)
    )
    covariance = np.linalg.inv(precision + np.diag(1 / np.concatenate([shared, *[own] * 3])))
    mean = covariance @ sum(each.T @ target for each, target in zip(maps, likelihood.target, strict=True))
    assert posterior.weights == pytest.approx(np.array(maps) @ mean)
    assert posterior.joint_covariance(slice(None)) == pytest.approx(covariance[len(shared) :, len(shared) :])
    assert posterior.variances(np.ones((3, len(shared)))) == pytest.approx(
        [(each @ covariance @ each.T).sum() for each in maps]
    )


@pytest.mark.parametrize("cause", ["time", "offer"])
def test_a_higher_base_rate_is_not_credited_to_the_variant_that_was_served_under_it(cause):
    rng, count = np.random.default_rng(0), 20_000
    is_high = np.arange(count) >= count // 2 if cause == "time" else rng.random(count) < 0.5
    variants = (rng.random(count) < np.where(is_high, 0.9, 0.1)).astype(int)
    rewards = rng.random(count) < np.where(is_high, 0.3, 0.1) * np.where(variants, 0.8, 1)
    assert rewards[variants == 1].mean() > 1.5 * rewards[variants == 0].mean()
    offers = is_high * 7 if cause == "offer" else None
    model = fit(observed([()] * count, variants, rewards, offers=offers), 2, 0, None)
    assert model.rates == pytest.approx([0.2, 0.16], abs=0.02)


def test_trials_whose_rewards_are_not_yet_due_are_no_failures():
    rng = np.random.default_rng(0)
    variants = rng.integers(2, size=20_000)
    due = np.where(variants, 0.2, 1.0)
    model = fit(observed([()] * 20_000, variants, rng.random(20_000) < 0.2 * due, due), 2, 0, None)
    assert model.rates == pytest.approx([0.2, 0.2], abs=0.02)


@pytest.mark.parametrize("worth", [1.0, 0.1])
def test_the_rates_have_honest_variances_for_conversions_and_for_revenue(worth):
    errors = []
    for seed in range(40):
        observations, means = shoppers(3000, seed)
        model = fit(observations._replace(total=observations.total * worth), 3, 2, None)
        errors.append((model.rates - worth * means.mean(0)) / np.sqrt(model.rate_variances))
    assert 0.7 < np.sqrt(np.mean(np.square(errors))) < 1.2


def test_a_range_does_not_end_on_a_visitors_exact_number():
    rng = np.random.default_rng(0)
    incomes, variants = rng.integers(20_000, 160_000, 4000), rng.integers(2, size=4000)
    rewards = rng.random(4000) < np.where((incomes >= 90_000) == variants, 0.5, 0.1)
    (finding,) = findings(fit(observed([(int(each),) for each in incomes], variants, rewards), 2, 1, None))
    cut = int(finding.groups[0].values.removeprefix("under ").replace(",", ""))
    assert cut % 100 == 0 and 80_000 < cut < 100_000
