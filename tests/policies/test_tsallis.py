import numpy as np

from tests.support.traffic import play
from whicharm.offline.files.rates import Rates
from whicharm.offline.simulation.scenario import Rules, Scenario
from whicharm.offline.simulation.simulator import simulate
from whicharm.policies import Policy


def test_a_tide_under_all_variants_does_not_mislead_it():
    ends = [*(round(100 * 1.6**power) for power in range(15)), 100_000]
    by_period = np.array([np.add([0.2, 0.02][turn % 2], [0.01, 0, 0, 0]) for turn in range(16)])
    rates = Rates(list("abcd"), by_period, np.diff([0, *ends]) / 100_000)
    scenario = Scenario(rates.overall[None], 100_000, periods=rates)
    assert (
        simulate(scenario, Rules(Policy("tsallis_inf")), 300, np.random.default_rng(0), False).regret.mean()
        < 250
    )


def test_the_service_learns_by_it_and_goes_on_after_redis_is_emptied(service):
    service.create(policy="tsallis_inf", window_seconds=5)
    play(service, {"a": 0.1, "b": 0.3}, 3000)
    before = service.column("allocation")
    assert before[1] > 0.9
    service.restore_redis({})
    service.drain()
    assert sum(each["variant"] == "b" for each in service.another_worker().choose_many(500)) > 425
