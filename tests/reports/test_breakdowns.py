"""The report's `breakdowns`."""

import numpy as np
import pytest

from tests.reports.reading import DAY, HOUR, read, said, send
from tests.support.logs import run
from tests.support.pages import page_of, section, words
from whicharm.cli import report as report_command
from whicharm.history import attributes
from whicharm.inference import group_table
from whicharm.writer.jobs import break_down

AMOUNTS = {"reward_range": [0, 1000], "missing_reward": 0}


def create(service, **fields):
    service.create(**{"policy": "uniform", "attributes": ["device"]} | fields)


def visit(service, count, outcome, devices=("phone", "desk"), seed=0, **fields):
    """`outcome` takes a variant, a device and a generator. Returns the decisions and their rewards."""
    rng, rewards = np.random.default_rng(seed), []
    for device in devices:
        for each in service.choose_many(count // len(devices), context={"device": device}, **fields):
            if (reward := outcome(each["variant"], device, rng)) is not None:
                rewards.append((each["decision_id"], reward))
    return rewards


def clicks(**rates):
    """`rates` are by device, and then by variant."""
    return lambda variant, device, rng: 1 if rng.random() < rates[device]["abc".index(variant)] else None


def play(service, *arguments, **fields):
    rewards = visit(service, *arguments, **fields)
    for start in range(0, len(rewards), 1000):
        send(service, rewards[start : start + 1000])


def groups(service, after=60, control="a", at=0):
    """Returns whether the attribute differs, and its groups by name, once they agree with themselves."""
    report = read(service, after)
    breakdown = report["breakdowns"][at]
    assert sum(group["trials"] for group in breakdown["groups"]) == report["trials"]
    for group in breakdown["groups"]:
        by_name = {each["name"]: each for each in group.pop("variants")}
        group |= by_name
        assert by_name[control]["lift"] is None
        for each in by_name.values():
            if each["lift"] is not None:
                assert each["lift"] == pytest.approx(each["rate"] / by_name[control]["rate"] - 1)
            if each["lift_interval"]:
                assert each["lift_interval"][0] <= each["lift"] <= each["lift_interval"][1]
    return breakdown["differs"], {group["name"]: group for group in breakdown["groups"]}


def test_an_experiment_without_attributes_has_none_and_stores_nothing(service):
    service.create()
    play(service, 100, clicks(phone=[1, 1], desk=[1, 1]))
    assert read(service, 60)["breakdowns"] == service.sql("SELECT * FROM breakdowns") == []


def test_there_are_no_groups_until_enough_trials_have_come(service):
    create(service)
    assert read(service)["breakdowns"] == [{"name": "device", "differs": False, "groups": [], "since": None}]
    service.choose_many(19, context={"device": "phone"})
    assert read(service, 60)["breakdowns"][0]["groups"] == []
    service.choose_many(1, context={"device": "phone"}, eligible=["b"])
    (group,) = read(service, 60)["breakdowns"][0]["groups"]
    assert (group["name"], group["trials"]) == ("phone", 20)
    assert [each["rate"] is None for each in group["variants"]] == [n < 10 for n in service.column("trials")]


@pytest.mark.parametrize("direction", ["higher", "lower"])
def test_a_group_that_would_lose_is_named_everywhere_and_holds_nothing_up(service, monkeypatch, direction):
    create(service, direction=direction, window_seconds=HOUR)
    phone, desk = ([0.2, 0.8], [0.6, 0.35]) if direction == "higher" else ([0.8, 0.2], [0.35, 0.6])
    play(service, 2000, clicks(phone=phone, desk=desk))
    differs, by_name = groups(service)
    assert differs
    for name, rates in (("phone", phone), ("desk", desk)):
        assert [by_name[name][each]["rate"] for each in "ab"] == pytest.approx(rates, abs=0.05)
    action, variant, message = said(read(service, 2 * HOUR))
    assert (action, variant) == ("ship", "b")
    assert message.endswith(" But “a” does better where “device” is “desk”.")
    lift = f"{groups(service)[1]['desk']['b']['lift']:+.1%}"
    page = words(page_of(service)).replace("−", "-")
    assert "By device: the groups differ" in page and "desk (1,000 visitors)" in page and lift in page
    monkeypatch.setattr(report_command, "open_reports", lambda _: service.parts.reports)
    printed = run("report", "test").stdout
    assert "By device: the groups differ." in printed and lift in printed


def test_the_control_is_kept_with_a_word_on_who_prefers_the_other(service):
    create(service, window_seconds=10)
    play(service, 2000, clicks(phone=[0.8, 0.2], desk=[0.35, 0.6]))
    assert said(read(service, 60))[2].endswith(" But “b” does better where “device” is “desk”.")


def test_one_relative_lift_on_unlike_base_rates_does_not_differ(service):
    create(service, **AMOUNTS)

    def spend(variant, device, rng):
        return rng.uniform(1, 3) * {"phone": 1, "desk": 50}[device] * {"a": 1, "b": 2}[variant]

    play(service, 1000, spend)
    differs, by_name = groups(service)
    assert not differs
    assert [each["b"]["lift"] for each in by_name.values()] == pytest.approx([1, 1], abs=0.15)


@pytest.mark.parametrize(("on_desk", "differs"), [(2, True), (8, False)])
def test_among_gains_and_losses_it_is_the_differences_that_differ(service, on_desk, differs):
    create(service, reward_range=[-50, 50], missing_reward=0)
    means = {"phone": {"a": -5, "b": -2}, "desk": {"a": 5, "b": on_desk}}
    play(service, 1000, lambda variant, device, rng: rng.normal(means[device][variant]))
    assert groups(service)[0] == differs


def test_a_ramp_under_a_rising_rate_biases_no_group(service):
    create(service, variants=[{"name": "a", "weight": 9}, {"name": "b", "weight": 1}], **AMOUNTS)
    play(service, 1000, lambda variant, *_: {"a": 10, "b": 12}[variant])
    service.patch(variants=[{"name": "a", "weight": 1}, {"name": "b", "weight": 9}])
    service.clock.advance(10)
    play(service, 1000, lambda variant, *_: {"a": 30, "b": 36}[variant])
    differs, by_name = groups(service)
    assert not differs
    for group in by_name.values():  # the plain means are 12 and 33.6
        assert (group["a"]["rate"], group["b"]["rate"]) == pytest.approx((20, 24), rel=0.1)


def test_a_control_that_is_seldom_served_any_more_makes_no_rate_wild(service):
    create(service, variants=list("abc"))
    devices = ["phone", "desk", "watch", "tv"]
    outcome = clicks(**{device: [0.1] * 3 for device in devices})
    play(service, 2000, outcome, devices, eligible=["a", "b"])
    service.patch(variants=[{"name": "c", "weight": 100}])
    play(service, 2000, outcome, devices, seed=1, eligible=["a", "c"])
    rates = [group[name]["rate"] for group in groups(service)[1].values() for name in "abc"]
    assert np.sqrt(np.mean((np.array(rates) - 0.1) ** 2)) < 0.03  # 250 trials leave an error of 0.02


def test_there_is_no_lift_until_the_control_has_had_a_reward_beside_the_variant(service):
    create(service, variants=list("abc"))
    play(service, 200, clicks(phone=[0.2, 0.2], desk=[0.2, 0.2]), eligible=["a", "b"])
    play(service, 80, clicks(phone=[0, 0, 0.5], desk=[0, 0, 0.5]), eligible=["a", "c"])
    phone = groups(service)[1]["phone"]
    assert phone["c"]["rate"] > 0 and phone["b"]["lift_interval"]
    assert phone["c"]["lift"] is phone["c"]["lift_interval"] is None


def test_slower_rewards_count_in_full_once_the_window_has_been_seen(service):
    """Only one group's rewards for `b` are slow, and half of the trials are too young to have had them."""
    create(service)
    slow = clicks(phone=[0, 0.5], desk=[0, 0])
    quick = clicks(phone=[0.5, 0], desk=[0.5, 0.5])
    rewards = visit(service, 2000, lambda *given: quick(*given) or (slow(*given) and 2))
    send(service, [(decision, 1) for decision, reward in rewards if reward == 1])
    service.clock.advance(3 * DAY)
    send(service, [(decision, 1) for decision, reward in rewards if reward == 2])
    service.clock.advance(4.5 * DAY)
    play(service, 2000, quick, seed=1)
    differs, by_name = groups(service, HOUR)
    assert not differs
    assert by_name["phone"]["b"]["lift"] == pytest.approx(0, abs=0.15)


def test_a_mean_is_by_event_and_segments_are_pooled(service):
    create(service, aggregate="mean", reward_range=[0, 100], segments=["x", "y"])
    sizes = {"phone": {"a": 10, "b": 10}, "desk": {"a": 20, "b": 40}}

    def order(variant, device, rng):
        return (
            sizes[device][variant] + rng.uniform(-2, 2)
            if rng.random() < 0.5 + 0.4 * (variant == "b")
            else None
        )

    for seed, segment in enumerate("xy"):
        play(service, 600, order, seed=seed, segment=segment)
    differs, by_name = groups(service)
    assert differs
    for device, rates in sizes.items():
        assert {each: by_name[device][each]["rate"] for each in "ab"} == pytest.approx(rates, abs=0.4)


def test_features_are_broken_down_too(service):
    service.create(features=["device"])
    for seed in range(2):  # the second visitors mostly get what suits them
        play(service, 900, clicks(phone=[0.3, 0.6], desk=[0.6, 0.3]), seed=seed)
        differs, by_name = groups(service)
        assert differs or seed
        for device, lift in (("phone", 1), ("desk", -0.5)):
            low, high = by_name[device]["b"]["lift_interval"]
            assert low < lift < high


def test_a_duel_gives_shares_of_wins_against_the_control(service):
    service.create(kind="duel", attributes=["device"])
    duels = [service.choose_many(200, context={"device": device}) for device in ("phone", "desk")]
    for own, preferred in zip(duels, "ab", strict=True):
        service.reward_many([each for each in own if each["rival"]], preferred=preferred)
    differs, by_name = groups(service)
    assert differs
    assert [by_name[device]["b"]["rate"] for device in ("phone", "desk")] == [0, 1]
    shown = section(page_of(service), "groups-1")
    assert "Lead over control" in shown
    for device, lead in (("phone", "−100.0"), ("desk", "+100.0")):
        assert f"{device} (200 visitors) a control b {lead} points" in shown


def test_a_few_duels_against_the_control_give_no_share(service):
    create(service, kind="duel", variants=list("abc"))
    for pair, count in (("ab", 60), ("bc", 60), ("ac", 8)):
        for each in service.choose_many(count, context={"device": "phone"}, eligible=list(pair)):
            service.reward(each, preferred=pair[1])
    phone = groups(service)[1]["phone"]
    assert (phone["b"]["rate"], phone["c"]["rate"]) == (1, None)


def test_groups_follow_later_values_attributes_and_controls(service, monkeypatch):
    monkeypatch.setattr(break_down, "_SAMPLE_TRIALS", 400)
    monkeypatch.setattr(attributes, "_SAMPLE_PLACES", 50)
    create(service, attributes=[], variants=["a", "b", "c"])
    outcome = clicks(phone=[0.2, 0.4, 0.8], desk=[0.2, 0.4, 0.8], watch=[0.2, 0.4, 0.8])
    play(service, 300, outcome)
    service.patch(attributes=["device"])
    play(service, 900, outcome)
    assert list(groups(service)[1]) in (["phone", "desk", "missing"], ["desk", "phone", "missing"])
    play(service, 600, outcome, ["watch"])
    assert groups(service)[1]["watch"]["trials"] == 600
    service.patch(variants=[{"name": "a", "enabled": False}])
    assert groups(service, control="b")[1]["watch"]["c"]["lift"] == pytest.approx(1, abs=0.4)
    before = groups(service, control="b")
    service.restore_redis({})
    assert groups(service, 0, control="b") == before
    service.patch(attributes=[])
    assert read(service)["breakdowns"] == service.sql("SELECT * FROM breakdowns") == []


def test_of_very_many_variants_the_control_and_the_most_tried_are_shown(service, monkeypatch):
    monkeypatch.setattr(break_down, "_MAX_CELLS", 16)
    create(service, variants=list("abcdefgh"), control="h")
    play(service, 200, lambda *_: 1, eligible=list("abch"))
    assert set(groups(service, control="h")[1]["phone"]) == {"name", "trials", *"abch"}
    play(service, 800, lambda *_: 1, eligible=list("efgh"))
    assert set(groups(service, control="h")[1]["phone"]) == {"name", "trials", *"efgh"}


def test_a_slot_whose_control_retires_reads_again_only_the_next_controls_trials(service, monkeypatch):
    monkeypatch.setattr(break_down, "_SAMPLE_TRIALS", 200)
    monkeypatch.setattr(attributes, "_SAMPLE_PLACES", 20)
    create(service, variants=["v0", "v1"], window_seconds=HOUR, **AMOUNTS)
    for day in range(6):
        devices = ["old"] if day < 3 else ["phone", "desk"]
        play(service, 200, lambda variant, *_: 10 + int(variant[1]), devices)
        read(service, DAY)
        service.patch(variants=[{"name": f"v{day}", "retired": True}, f"v{day + 2}"])
    play(service, 200, lambda variant, *_: 10 + int(variant[1]))
    (breakdown,) = read(service, DAY)["breakdowns"]
    assert {group["name"]: group["trials"] for group in breakdown["groups"]} == {"phone": 200, "desk": 200}
    for group in breakdown["groups"]:
        assert {each["name"]: each["rate"] for each in group["variants"]} == pytest.approx(
            {"v6": 16, "v7": 17}
        )
    assert service.sql("SELECT * FROM job_failures") == []


def test_retiring_the_other_variants_does_not_make_a_difference_clearer(service, monkeypatch):
    seen, differ = [], group_table.differ
    monkeypatch.setattr(group_table, "differ", lambda each: seen.append(each[0]) or differ(each))
    create(service, variants=list("abc"))
    play(service, 900, clicks(phone=[0.4, 0.7, 0.4], desk=[0.4, 0.4, 0.4]))
    groups(service)
    before = seen[-1]
    service.retire("c")
    assert set(groups(service)[1]["phone"]) == {"name", "trials", "a", "b"}
    assert seen[-1] <= before + 1e-9


def test_a_widened_window_counts_late_rewards(service):
    create(service, window_seconds=10)
    rewards = visit(service, 200, lambda *_: 1)
    service.clock.advance(20)
    send(service, rewards)
    assert groups(service)[1]["phone"]["a"]["rate"] == 0
    service.patch(window_seconds=30)
    assert groups(service)[1]["phone"]["a"]["rate"] == 1


@pytest.mark.storage
def test_a_value_that_erasures_make_rare_is_stored_no_longer(service):
    create(service)
    service.choose_many(20, users="u", context={"device": "rare-device"})
    service.choose_many(50, context={"device": "phone"})
    assert "rare-device" in groups(service, 8 * DAY)[1]
    service.ok("POST", "/admin/erasures", {"user_id": "u3"})
    assert service.sql("SELECT recap FROM recaps") == [(None,)]  # a recommendation can name a group
    assert "rare-device" not in str(
        [bytes(each) for (each,) in service.sql("SELECT figures FROM breakdowns")]
    )
    assert list(groups(service)[1]) == ["phone", "other"]


def test_a_few_erasures_among_many_trials_start_nothing_over(service):
    create(service)
    service.choose_many(1000, users="u", context={"device": "phone"})
    groups(service)
    service.ok("POST", "/admin/erasures", {"user_id": "u3"})
    assert list(groups(service)[1]) == ["phone"]
    service.ok("POST", "/admin/erasures", {"user_id": "u4"})
    assert list(groups(service)[1]) == ["phone or other"]


def test_a_value_that_only_an_early_visitor_sent_is_not_named_for_good(service):
    create(service)
    service.choose_many(20, context={"device": "early-device"})
    assert list(groups(service)[1]) == ["early-device"]
    for _ in range(5):
        service.choose_many(1000, context={"device": "phone"})
    assert list(groups(service)[1]) == ["phone", "other"]


def test_values_stay_text_on_the_page(service):
    create(service)
    service.choose_many(30, context={"device": "<script>x</script>"})
    service.clock.advance(60)
    assert "&lt;script&gt;x" in page_of(service)
