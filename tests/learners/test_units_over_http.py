"""What the service reports of amounts and means, whatever the range and the direction."""

from random import Random

import pytest

LEARNERS = {"rates": {}, "features": {"features": ["device"]}}
LOAD_TIME = {"aggregate": "mean", "direction": "lower", "reward_range": [0, 1e9]}


def play(service, name, reward_of, each=400):
    """Gives `a` and `b` exactly so many trials each. `reward_of(variant, rng)` returns a reward, or None."""
    rng, requests = Random(0), []
    drawn = service.choose_many(1000, name, users="u", defer=True, context={"device": "phone"})
    for variant in "ab":
        ids = [{"decision_id": one["decision_id"]} for one in drawn if one["variant"] == variant][:each]
        service.ok("POST", "/expose/batch", {"requests": ids})
        rewards = ((one, reward_of(variant, rng)) for one in ids)
        requests += [
            one | {"reward": reward, "event_id": "1"} for one, reward in rewards if reward is not None
        ]
    service.ok("POST", "/reward/batch", {"requests": requests})


def order(variant, rng):
    return rng.uniform(5, 30) * (1 if variant == "a" else 2) if rng.random() < 0.2 else None


@pytest.mark.parametrize("learner", LEARNERS)
def test_revenue_reads_the_same_in_any_range_under_any_names_and_mirrored(service, learner):
    service.create("tight", reward_range=[0, 60], **LEARNERS[learner])
    service.create("generous", ["b", "a"], reward_range=[-1e9, 1e9], **LEARNERS[learner])
    mirror = {"reward_range": [-1e9, 100], "direction": "lower", "missing_reward": 100}
    service.create("mirrored", **mirror, **LEARNERS[learner])
    play(service, "tight", order)
    play(service, "generous", order)
    play(service, "mirrored", lambda *each: (amount := order(*each)) and 100 - amount)
    service.drain()
    service.clock.advance(3600)
    tight, generous, mirrored = (
        service.report(name)["variants"] for name in ("tight", "generous", "mirrored")
    )
    for variant, truth in zip(tight, (3.5, 7), strict=True):
        assert variant["rate"] == pytest.approx(variant["observed_rate"], rel=0.15)
        assert truth / 2 < variant["interval"][0] < truth < variant["interval"][1] < 1.5 * truth
    # The context model is fitted to trials in order of time, and those of one millisecond are in none.
    close = 1e-6 if learner == "rates" else 0.05
    for one, other, flipped in zip(tight, generous[::-1], mirrored, strict=True):
        expected = pytest.approx([one["observed_rate"], one["rate"], *one["interval"]], rel=close)
        assert [other["observed_rate"], other["rate"], *other["interval"]] == expected
        assert [
            100 - each for each in (flipped["observed_rate"], flipped["rate"], *flipped["interval"][::-1])
        ] == expected
        assert [other["allocation"], flipped["allocation"]] == pytest.approx(
            [one["allocation"]] * 2, abs=close
        )
        alpha, beta = one["posterior"].values()
        assert 60 * alpha / (alpha + beta) == pytest.approx(one["rate"])


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_slower_page_gains_nothing_by_reporting_less(service, learner):
    def load_time(variant, rng):
        mean, reporting = (1100, 0.95) if variant == "a" else (1600, 0.4)
        return rng.gauss(mean, 200) if rng.random() < reporting else None

    service.create(variants=["a", "b"], **LOAD_TIME, **LEARNERS[learner])
    play(service, "test", load_time)
    variants = service.report()["variants"]
    for variant, mean in zip(variants, (1100, 1600), strict=True):
        assert [variant["observed_rate"], variant["rate"]] == pytest.approx([mean] * 2, rel=0.03)
        assert variant["interval"][0] < variant["rate"] < variant["interval"][1] < 1.1 * mean
        assert variant["successes"] + variant["failures"] == pytest.approx(variant["rewarded"])
        assert variant["effective_trials"] == pytest.approx(variant["rewarded"])
        assert variant["pending"] == 400 - variant["rewarded"]
    service.clock.advance(10)
    served = [each["variant"] for each in service.choose_many(200, context={"device": "phone"})]
    assert min(variants[0]["allocation"], served.count("a") / 200) > 0.9


def test_a_variant_with_no_event_has_no_rate(service):
    service.create(**LOAD_TIME)
    play(service, "test", lambda variant, rng: rng.gauss(1100, 200) if variant == "a" else None, each=50)
    silent = service.report()["variants"][1]
    assert [silent[field] for field in ("trials", "observed_rate", "rate", "interval")] == [
        50,
        None,
        None,
        None,
    ]
    assert service.report()["verdict"]["leader"] == "a"


@pytest.mark.parametrize("reward", [0, 7.3])
def test_equal_rewards_have_no_leader(service, reward):
    service.create(reward_range=[0, 1e9])
    play(service, "test", lambda variant, rng: reward, each=30)
    report = service.report()
    assert [(each["rate"], each["interval"]) for each in report["variants"]] == [
        (pytest.approx(reward), None)
    ] * 2
    assert report["verdict"]["leader"] is None
    assert service.read("regret")["estimate"] is None
