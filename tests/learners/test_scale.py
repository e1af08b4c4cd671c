"""Rates, intervals and allocations owe nothing to the declared range, the units or the variants' order."""

from typing import get_args

import numpy as np
import pytest

from whicharm.learners.config import LearnerConfig
from whicharm.learners.context.learning import fit
from whicharm.learners.context.observations import Observations
from whicharm.learners.learner import AllocationRequest
from whicharm.offline.rehearsal import Rehearsal
from whicharm.offline.simulation.rates import RatesWorld
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import Simulation
from whicharm.policies import Policy, PolicyName
from whicharm.stats.beta import Beta
from whicharm.stats.cohorts import Cohorts
from whicharm.stats.scale import Scale
from whicharm.stats.sums import Sums

DEFAULT = Policy("tuned_thompson")
POLICIES = [Policy(name, delta=0.1 if name == "ucb" else None) for name in get_args(PolicyName)]
OFFERS = np.array([[1, 1, 1], [1, 1, 0], [0, 1, 1]], bool)
EVERY = np.ones(3, bool)


def serve(service, at, offered, trials, places, rewards, events=None):
    """Adds `trials` for each offered variant, and the rewards of those in the flat `places`."""
    shape = service.sums.trials.shape
    added = Sums(np.broadcast_to(trials * offered, shape), *np.zeros((2, *shape)))
    offer = service.add_trials(at, offered, added, np.zeros(shape[0]))
    none = np.zeros(len(places))
    service.add_rewards(none + at, none, np.full(len(places), offer), places, rewards, none, events)


def history(seed):
    """Returns periods of (offer, trials, rewarded variants, rewards), with refunds among the orders."""
    rng, periods = np.random.default_rng(seed), []
    for offered in OFFERS[np.arange(12) % 3]:
        trials = rng.integers(200, 400, 3)
        variants = np.repeat(np.arange(3), rng.binomial(trials * offered, 0.1))
        periods.append((offered, trials, variants, rng.lognormal(3 + 0.1 * variants, 0.7) - 10))
    return periods


def figures(periods, config, unit=1.0, order=(0, 1, 2), offers=()):
    """Returns what a worker, and then a report, makes of the periods, in their own units and order."""
    order, service, results = np.array(order), Rehearsal((1, 1, 3), config), []
    for offered in offers:  # numbers them
        service._offers.number(offered[order])
    for at, (offered, trials, variants, rewards) in enumerate(periods):
        service.learner(1000 * at)
        serve(service, 1000 * at, offered[order], trials[order], order.argsort()[variants], unit * rewards)
    for for_report in (False, True):
        learner = service.learner(1000 * len(periods) - 500, for_report=for_report)
        estimate = learner.estimate(EVERY)
        results += [each[0] / unit for each in (estimate.rates, *estimate.interval)]
        results.append(learner.allocate(AllocationRequest(EVERY, 0, 100)).shares[0])
    return np.array(results)[:, order.argsort()]


@pytest.mark.parametrize("is_mean", [False, True], ids=["trials", "mean"])
@pytest.mark.parametrize(("seed", "policy"), list(enumerate(POLICIES)), ids=get_args(PolicyName))
def test_nothing_changes_with_the_range_the_units_or_the_order(seed, policy, is_mean):
    periods, config = history(seed), LearnerConfig(policy, declared=Scale(-10, 1000), is_mean=is_mean)
    expected = pytest.approx(figures(periods, config), rel=1e-6, abs=1e-9)
    assert figures(periods, config._replace(declared=Scale(-1e9, 1e12))) == expected
    assert figures(periods, config._replace(declared=Scale(-1e-3, 0.1)), unit=1e-4) == expected
    assert figures(periods, config, order=(2, 0, 1), offers=OFFERS[::-1]) == expected


@pytest.mark.parametrize("outlier", [5000.0, -5000.0])
def test_a_worker_takes_in_a_new_extreme_before_the_next_snapshot(outlier):
    service = Rehearsal((1, 1, 3), LearnerConfig(DEFAULT, declared=Scale(-1e6, 1e6)))
    for at, (_, trials, variants, rewards) in enumerate(history(0) * 3):
        serve(service, 1000 * at, EVERY, trials, variants, rewards)
    snapshot = service.learner(36_000).knowledge.snapshot
    serve(service, 36_001, EVERY, 1, np.array([0]), np.array([outlier]))
    worker, fresh = service.learner(36_002), service.learner(36_002, for_report=True)
    assert worker.knowledge.snapshot is snapshot
    (low, high), carried = fresh.estimate(EVERY).interval, worker.estimate(EVERY)
    assert np.abs((carried.rates - fresh.estimate(EVERY).rates) / (high - low)).max() < 0.15
    assert carried.interval[1] - carried.interval[0] == pytest.approx(high - low, rel=0.25)


def test_a_prior_means_the_same_under_a_wider_range():
    narrow, wide, prior = Scale(-10, 1000), Scale(-10, 1e9), Beta(np.array([3e3]), np.array([2e5]))
    results = []
    for declared in (narrow, wide):
        priors = np.array([np.ravel(declared.belief_from(narrow, prior)), [np.nan] * 2, [np.nan] * 2])
        results.append(figures(history(1), LearnerConfig(DEFAULT, declared=declared, priors=priors)))
    assert results[1] == pytest.approx(results[0], rel=1e-6)
    assert results[0][0, 0] > 1.05 * figures(history(1), LearnerConfig(DEFAULT, declared=narrow))[0, 0]


@pytest.mark.parametrize("is_mean", [False, True], ids=["trials", "mean"])
@pytest.mark.parametrize("value", [0.0, 0.1, -1100.0])
def test_equal_rewards_give_that_rate_with_no_interval_and_no_leader(value, is_mean):
    service = Rehearsal((1, 1, 3), LearnerConfig(DEFAULT, declared=Scale(-1e9, 1e9), is_mean=is_mean))
    trials = np.array([10, 300, 4000])
    serve(service, 0, EVERY, trials, np.repeat(np.arange(3), trials), np.full(trials.sum(), value))
    estimate = service.learner(5000, for_report=True).estimate(EVERY)
    assert estimate.rates[0].tolist() == [pytest.approx(value)] * 3
    assert np.isnan(estimate.interval).all()
    assert not estimate.has_leader


def test_a_rare_large_order_is_not_locked_out_by_a_common_small_one():
    class Prices(Scenario):
        def worth(self, variants, rng):
            return self.orders[variants]

    scenario = Prices(np.array([[0.5, 0.01]]), 20_000, orders=np.array([0.4, 40]) / 1000, window=1)
    world = RatesWorld(scenario, LearnerConfig(DEFAULT), 60, np.random.default_rng(0))
    runs = Simulation(world, analyse=False).run()
    assert (runs.regret < runs.even_split_regret / 2).all()


@pytest.mark.parametrize("own_share", [0.0, 1.0], ids=["alike", "independent"])
def test_the_interval_of_a_mean_covers_when_a_trial_has_many_events(own_share):
    runs, rng, means = 200, np.random.default_rng(0), np.array([-1100.0, -1600.0])
    config = LearnerConfig(DEFAULT, declared=Scale(-1e9, 0), window_ms=1e9, is_mean=True)
    service = Rehearsal((runs, 1, 2), config)
    places = np.repeat(np.arange(2 * runs), rng.binomial(1000, [0.95, 0.4], (runs, 2)).ravel())
    events = rng.integers(1, 10, len(places))
    owners = np.repeat(np.arange(len(places)), events)
    luck = (
        own_share * rng.gamma(9, 1 / 9, len(owners))
        + (1 - own_share) * rng.gamma(9, 1 / 9, len(places))[owners]
    )
    values = means[places[owners] % 2] * luck
    service.add_extremes(places[owners] // 2, values)
    serve(service, 0, EVERY[:2], 1000, places, np.bincount(owners, values), events.astype(float))
    learner = service.learner(2000, for_report=True)
    low, high = learner.estimate(EVERY[:2]).interval
    assert 0.92 <= ((low <= means) & (means <= high)).mean() <= 0.995
    assert learner.allocate(AllocationRequest(EVERY[:2])).shares[:, 0].min() > 0.9


@pytest.mark.parametrize(
    "policy", [each for each in POLICIES if each.kind.learns], ids=lambda each: each.name
)
def test_a_variant_with_no_event_has_no_rate_and_does_not_take_the_traffic(policy):
    rng, service = np.random.default_rng(0), Rehearsal((1, 1, 3), LearnerConfig(policy, is_mean=True))
    for at in range(0, 20_000, 500):
        trials = rng.multinomial(
            500, service.learner(at).allocate(AllocationRequest(EVERY, 0, 500)).shares[0]
        )
        variants = np.repeat([0, 1], trials[:2])
        serve(service, at, EVERY, trials, variants, rng.beta(5 + variants, 5))
    assert service.learner(20_000).estimate(EVERY).has_rate.tolist() == [[True, True, False]]
    assert service.sums.trials[0, 0, 2] < 2000


def test_the_context_model_gives_a_mean_in_the_users_units_and_allows_for_alike_events():
    rng, variants = np.random.default_rng(0), np.arange(2000) % 2
    events = (rng.random(2000) < np.array([0.95, 0.4])[variants]) * 8.0
    values = rng.normal(np.array([-1100, -1600])[variants], 200)
    scale = Scale(values.min(), values.max())
    seen = Observations([()] * 2000, variants, np.ones(2000), values * events, 0 * variants, 0, scale, events)
    model = fit(seen, 2, 0, None)
    assert model.rates == pytest.approx([-1100, -1600], abs=30)
    assert np.sqrt(model.rate_variances) == pytest.approx(200 / np.sqrt([950, 400]), rel=0.7)
    assert (model.rate_variances > 0.8 * 200**2 / np.array([950, 400])).all()


def test_cohorts_keep_events_beside_the_inverse_sums_and_only_when_there_are_any():
    cohorts = Cohorts((1, 2))
    cohorts.open(np.zeros(1), np.ones(1), 0)
    cohorts.sums.trials[:], size = 5, len(cohorts.to_bytes())
    assert cohorts.by_event().totals().trials.tolist() == [[0, 0]]
    assert len(cohorts.to_bytes()) == size
    cohorts.events()[:] = 7
    cohorts.inverse_sums()[:] = 9
    stored = Cohorts.from_bytes(cohorts.to_bytes(), (1, 2))
    assert (stored.totals().trials.tolist(), stored.by_event().totals().trials.tolist()) == (
        [[5, 5]],
        [[7, 7]],
    )
    assert stored.weigh(1, 0, None).inverse.ravel() == pytest.approx([9] * 4)
