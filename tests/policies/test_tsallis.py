import numpy as np
import pytest

from tests.support.traffic import play
from whicharm.learners.config import LearnerConfig
from whicharm.offline.files.rates import Rates
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import simulate
from whicharm.policies import Policy
from whicharm.writer.jobs.weigh import snapshot_of


def test_a_tide_under_all_variants_does_not_mislead_it():
    ends = [*(round(100 * 1.6**power) for power in range(15)), 100_000]
    by_period = np.array([np.add([0.2, 0.02][turn % 2], [0.01, 0, 0, 0]) for turn in range(16)])
    rates = Rates(list("abcd"), by_period, np.diff([0, *ends]) / 100_000)
    scenario = Scenario(rates.overall[None], 100_000, periods=rates)
    assert (
        simulate(
            scenario, LearnerConfig(Policy("tsallis_inf")), 300, np.random.default_rng(0), False
        ).regret.mean()
        < 250
    )


def test_a_variant_that_starts_worst_and_ends_best_is_not_written_off():
    by_period = np.array([[0.02, 0.05, 0.04, 0.04], [0.08, 0.05, 0.04, 0.04]])
    rates = Rates(list("abcd"), by_period, np.array([0.1, 0.9]))
    scenario = Scenario(rates.overall[None], 100_000, periods=rates)
    runs = simulate(scenario, LearnerConfig(Policy("tsallis_inf")), 600, np.random.default_rng(0), False)
    # The simulator measures against each period's best, which the best fixed variant trails by 300.
    assert runs.regret.mean() - 300 < 180


def test_the_history_weights_each_trial_by_its_logged_probability(service):
    service.create(policy="tsallis_inf", window_seconds=1000)
    chosen = []
    for number in range(90):  # one period, in which the allocation keeps changing
        chosen.append(service.choose())
        if number % (2 if chosen[-1]["variant"] == "b" else 7) == 0:
            service.reward(chosen[-1])
    service.clock.advance(2000)
    rows = service.history()
    assert len({row["probability"] for row in rows}) > 20
    pooled = np.mean([row["reward"] or 0 for row in rows])
    expected = [
        sum(((row["reward"] or 0) - pooled) / row["probability"] for row in rows if row["variant"] == name)
        for name in "ab"
    ]
    with service.database.reading() as connection:
        snapshot = snapshot_of(connection, service.parts.reports.experiment("test"), service.clock())
    assert snapshot.advantages.unpack()[0, 0] == pytest.approx(expected)


def test_an_experiment_that_changes_to_it_keeps_what_it_has_learned(service):
    service.create(policy="uniform", window_seconds=5)
    play(service, {"a": 0.1, "b": 0.3}, 2000)
    service.drain()
    service.patch(policy="tsallis_inf")
    play(service, {"a": 0.1, "b": 0.3}, 100)
    service.clock.advance(60)
    assert service.column("allocation")[1] > 0.9


def test_the_service_learns_by_it_and_goes_on_after_redis_is_emptied(service):
    service.create(policy="tsallis_inf", window_seconds=5)
    play(service, {"a": 0.1, "b": 0.3}, 3000)
    before = service.column("allocation")
    assert before[1] > 0.9
    service.restore_redis({})
    service.drain()
    assert sum(each["variant"] == "b" for each in service.another_worker().choose_many(500)) > 425
