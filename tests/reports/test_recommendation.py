import numpy as np
import pytest
from scipy.stats import norm

from tests.support.traffic import play

DAY = 86_400


def settled(service, name="test"):
    service.clock.advance(11)
    return service.report(name)["recommendation"]


def reward_exactly(service, decisions, **counts):
    """Rewards so many of each variant's decisions, spread evenly, and returns the z of b against a."""
    trials = {}
    for variant, count in counts.items():
        own = [each for each in decisions if each["variant"] == variant]
        service.reward_many([own[int(place)] for place in np.linspace(0, len(own) - 1, count)])
        trials[variant] = len(own)
    pooled = sum(counts.values()) / len(decisions)
    gap = counts["b"] / trials["b"] - counts["a"] / trials["a"]
    return gap / np.sqrt(pooled * (1 - pooled) * (1 / trials["a"] + 1 / trials["b"]))


def visitors(service, count):
    decisions = []
    for _ in range(count // 100):
        decisions += service.choose_many(100)
        service.clock.advance(0.01)
    return decisions


def with_z(service, decisions, z):
    """Gives a 30%, and b what makes that z."""
    a, b = (sum(each["variant"] == variant for each in decisions) for variant in "ab")
    gap = z * np.sqrt(0.32 * 0.68 * (1 / a + 1 / b))
    assert reward_exactly(service, decisions, a=round(0.3 * a), b=round((0.3 + gap) * b)) == pytest.approx(
        z, abs=0.08
    )


def test_a_default_test_of_a_small_shop_ends_in_a_decision_near_the_day_foretold(service):
    service.create()
    forecasts = {}
    for day in range(45):
        for quarter in range(4):
            play(service, {"a": 0.03, "b": 0.036}, 500, seed=4 * day + quarter, batch=250)
            service.clock.advance(DAY / 4)
            service.drain()
        if (said := service.report()["recommendation"])["action"] != "wait":
            break
        assert said["days_left"] > 6 - day
        forecasts[day] = said["days_left"]
    assert (said["action"], said["variant"], said["days_left"]) == ("safe_to_ship", "b", 0)
    assert 0 < said["expected_loss"] < 0.0025 and day >= 6
    assert "not proven" in said["message"] and "win" not in said["message"]
    assert 1 / 3 < np.median([left / (day - then) for then, left in forecasts.items() if left]) < 3
    assert service.ok("GET", "/admin/experiments")["experiments"][0]["recommendation"] == said


def test_the_expected_loss_is_the_posteriors_and_nothing_is_safe_before_the_window_is_seen(service):
    service.create(variants=["a", "b", "c"], policy="uniform", window_seconds=10)
    play(service, {"a": 0.2, "b": 0.21, "c": 0.2}, 3000)
    service.patch(tolerated_loss=1)
    service.clock.advance(6)
    assert service.advice() == ("wait", None)
    service.patch(tolerated_loss=0.0025)
    loss, report = settled(service)["expected_loss"], service.report()
    draws = np.array(
        [
            np.random.default_rng(n).beta(*each["posterior"].values(), 400_000)
            for n, each in enumerate(report["variants"])
        ]
    )
    leader = draws["abc".index(report["verdict"]["leader"])]
    assert loss == pytest.approx((draws.max(0) - leader).mean() / leader.mean(), rel=0.02)
    assert service.advice() == ("wait", None)

    service.patch(tolerated_loss=1.2 * loss)
    assert service.advice() == ("safe_to_ship", report["verdict"]["leader"])


def test_few_outcomes_are_never_safe_and_auto_conclude_needs_a_proof(service):
    service.create(policy="uniform", window_seconds=10, tolerated_loss=0.5, auto_conclude=True)
    play(service, {"a": 0.05, "b": 0.06}, 1000)
    assert settled(service)["action"] == "wait"
    play(service, {"a": 0.05, "b": 0.06}, 2000, seed=1)
    assert (settled(service)["action"], service.report()["state"]) == ("safe_to_ship", "running")


def test_rates_that_are_not_positive_have_no_share_to_lose_and_no_lift(service):
    service.create(policy="uniform", window_seconds=10, reward_range=[-1, 0], tolerated_loss=1)
    play(service, {"a": 0.3, "b": 0.31}, 2000, reward=-1)
    said, pair = settled(service), service.report()["verdict"]["comparisons"][0]
    assert (said["action"], said["expected_loss"], pair["lift"], pair["lift_interval"]) == (
        "wait",
        *[None] * 3,
    )


def test_a_variant_gains_no_lift_from_the_times_at_which_it_was_served_alone(service):
    service.create(policy="uniform", window_seconds=10)
    play(service, {"a": 0.2, "b": 0.3}, 6000)
    play(service, {"a": 0.6}, 6000, eligible=["a"])
    settled(service)
    a, b = service.report()["variants"]
    assert a["observed_rate"] > b["observed_rate"]
    # Over all trials, b would have added between as many points and as large a share as it did beside a.
    assert 0.1 / 0.4 - 0.05 < b["lift"] == pytest.approx(b["rate"] / a["rate"] - 1)
    assert 0 < b["lift_interval"][0] <= b["lift"] < 0.5 < b["lift_interval"][1]


def test_a_rate_is_never_said_to_fall_by_more_than_itself(service):
    service.create(policy="uniform", window_seconds=10)
    play(service, {"a": 0.1, "b": 0.02}, 300)
    settled(service)
    pair = service.report()["verdict"]["comparisons"][0]
    assert pair["interval"][0] < -0.15 and -1 <= pair["lift_interval"][0] < -0.9


def test_the_first_row_that_fits_wins(service):
    service.create(variants=["a", "b", "c"], policy="uniform", window_seconds=10)
    play(service, {"a": 0.1, "b": 0.5, "c": 0.1}, 2000)
    assert (settled(service)["action"], service.advice()) == ("ship", ("ship", "b"))
    for patch, advice in (
        ({"state": "paused"}, ("ship", "b")),
        ({"half_life_seconds": 60}, ("keep_running", None)),
        ({"variants": [{"name": name, "enabled": False} for name in "bc"]}, ("none", None)),
        ({"variants": [{"name": "c", "enabled": True}], "half_life_seconds": None}, ("wait", None)),
        ({"state": "concluded", "winner": "a"}, ("none", None)),
        ({"state": "archived"}, ("none", None)),
    ):
        service.patch(**patch)
        assert service.advice() == advice, patch
        assert service.report()["recommendation"]["days_left"] == (0 if advice[1] else None)


@pytest.mark.parametrize(
    ("desktop", "action"), [({"a": 0.3, "b": 0.1}, "keep_running"), ({"a": 0.1, "b": 0.3}, "ship")]
)
def test_segments_with_different_winners_keep_running(service, desktop, action):
    service.create(segments=["phone", "desktop"], window_seconds=10)
    for seed in range(40):
        play(service, {"a": 0.1, "b": 0.3}, 100, seed, segment="phone", batch=50)
        play(service, desktop, 100, seed + 100, segment="desktop", batch=50)
    assert settled(service)["action"] == action


def test_an_item_of_the_list_can_be_sent_back(service):
    service.create(metrics=[{"name": "error", "guardrail": True}])
    (item,) = service.ok("GET", "/admin/experiments")["experiments"]
    assert service.send("POST", "/admin/experiments", item).status_code == 200
    assert (
        service.ok("PATCH", "/admin/experiments/test", item) | {"recommendation": item["recommendation"]}
        == item
    )


class TestPlannedTrials:
    @pytest.fixture(autouse=True)
    def planned(self, service):
        service.create(policy="uniform", planned_trials=3000, window_seconds=10, tolerated_loss=0.5)

    def winner(self, service):
        service.clock.advance(11)
        return service.report()["verdict"]["winner"]

    @pytest.mark.parametrize(("z", "winner"), [(2.25, "b"), (1.85, None)])
    def test_the_look_is_a_z_test_on_exactly_the_first_trials(self, service, z, winner):
        assert norm.isf(0.02) == pytest.approx(2.05, abs=0.01)
        with_z(service, visitors(service, 3000), z)
        reward_exactly(service, visitors(service, 100), a=5 if z < 2 else 35, b=35 if z < 2 else 5)
        assert self.winner(service) == winner
        assert service.advice()[0] == ("ship" if winner else "safe_to_ship")

    def test_nothing_is_safe_before_it_and_the_days_left_go_by_the_traffic(self, service):
        for seed in range(10):
            play(service, {"a": 0.3, "b": 0.33}, 100, seed)
            service.clock.advance(DAY / 2)
            service.drain()
        said = service.report()["recommendation"]
        assert (said["action"], said["days_left"]) == ("wait", pytest.approx(10, rel=0.01))

    def test_a_clear_winner_need_not_wait_for_it(self, service):
        play(service, {"a": 0.1, "b": 0.5}, 1000)
        assert self.winner(service) == "b"

    @pytest.mark.storage
    def test_a_wider_window_gives_no_second_look(self, service):
        decisions = visitors(service, 3000)
        with_z(service, decisions, 1.5)
        assert self.winner(service) is None
        service.reward_many([each for each in decisions if each["variant"] == "b"][1:36])
        service.patch(window_seconds=15)
        assert self.winner(service) is None
        service.sql("DELETE FROM looks")
        service.patch(window_seconds=16)
        assert self.winner(service) == "b"

    def test_its_winner_survives_a_widening_that_confirms_it_but_a_new_variant_gets_no_look(self, service):
        with_z(service, visitors(service, 3000), 2.4)
        assert self.winner(service) == "b"
        service.patch(window_seconds=11)
        assert self.winner(service) == "b"
        service.patch(variants=["c"], reward_range=[0, 2])
        assert self.winner(service) is None

    @pytest.mark.parametrize(
        ("patch", "status"),
        [
            ({"planned_trials": 4000}, 409),
            ({"planned_trials": None}, 409),
            ({"policy": "thompson"}, 422),
            ({"half_life_seconds": 60}, 422),
        ],
    )
    def test_it_is_fixed_and_needs_an_even_split(self, service, patch, status):
        service.choose()
        reply = service.send("PATCH", "/admin/experiments/test", patch)
        assert (reply.status_code, reply.json["field"]) == (status, "planned_trials")


@pytest.mark.parametrize("best", [0, 0.005])
def test_a_leader_with_few_errors_is_not_held_back_for_want_of_errors(service, best):
    service.create(direction="lower", window_seconds=10)
    play(service, {"a": 0.1, "b": best}, 30_000, batch=200)
    said = settled(service)
    assert (said["action"] in ("ship", "safe_to_ship"), said["variant"], service.failing_checks()) == (
        True,
        "b",
        [],
    )


def test_nothing_is_safe_where_late_rewards_may_be_all_the_difference(service):
    service.create(policy="uniform", window_seconds=10)
    decisions = visitors(service, 20_000)
    a, b = ([each for each in decisions if each["variant"] == variant] for variant in "ab")
    for start in range(0, 11_000, 1000):
        service.reward_many(a[start : start + 1000][::2] + b[start : start + 1000][1::24])
        service.reward_many(b[start : start + 1000][::2])
    service.clock.advance(11)
    service.reward_many(a[1::22])
    said = service.report()["recommendation"]
    assert (service.failing_checks(), said["action"], said["days_left"]) == ([], "wait", None)
    assert "Lengthen `window_seconds`" in said["message"]
