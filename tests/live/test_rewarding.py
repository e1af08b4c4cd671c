import pytest

pytestmark = pytest.mark.storage


def test_a_decision_rewarded_twice_is_one_success(service):
    service.create()
    decision = service.choose(user_id="u")
    assert [service.reward(decision), service.reward(decision, reward=0)] == ["counted", "duplicate"]
    assert service.reward(experiment="test", user_id="u") == "duplicate"
    assert sum(service.column("successes")) == 1


def test_successes_never_exceed_trials_among_unknown_and_repeated_rewards(service):
    service.create()
    ids = [each["decision_id"] for each in service.choose_many(30)]
    requests = [{"decision_id": each} for real in ids for each in (real, real[::-1], real, "nonsense")]
    results = service.ok("POST", "/reward/batch", {"requests": requests})["results"]
    assert [each.get("status") or each["error"]["status"] for each in results] == [
        "counted",
        404,
        "duplicate",
        404,
    ] * 30
    assert service.column("successes") == service.column("trials")


def test_a_reward_before_the_first_decision_leaves_no_trace(service):
    service.create()
    assert service.reward(experiment="test", user_id="u") == "not_enrolled"
    service.drain()
    assert (service.sql("SELECT * FROM rewards"), service.redis_counts().rewarded.sum()) == ([], 0)
    service.choose(user_id="u")
    assert service.reward(experiment="test", user_id="u") == "counted"


@pytest.mark.parametrize("reward", ["-1", "2", '"1"', "NaN", "null", "1e999", "[1]", "1" + "0" * 400])
def test_a_refused_reward_leaves_the_decision_open(service, reward):
    service.create()
    decision = service.choose()
    response = service.send(
        "POST", "/reward", data=f'{{"decision_id": "{decision["decision_id"]}", "reward": {reward}}}'
    )
    assert response.status_code == (400 if reward == "NaN" else 422)
    assert service.reward(decision, reward=True) == "counted"


def test_every_change_to_an_id_is_404(service):
    service.create()
    real = service.choose()["decision_id"]
    forged = [real[:at] + ("A" if real[at] != "A" else "B") + real[at + 1 :] for at in range(len(real))]
    forged += [real + "=", real + "AAAA", real[:-4], f" {real}", real[:9] + "\n" + real[9:], "é" * 53, "a"]
    before = service.redis_contents()
    assert {service.send("POST", "/reward", {"decision_id": each}).status_code for each in forged} == {404}
    assert service.redis_contents() == before


def test_ids_die_with_their_experiment_even_if_its_name_returns(service):
    service.create()
    other = service.another_worker()
    decisions = [other.choose(user_id="u"), other.choose(force="a")]
    service.patch(state="archived")
    assert other.reward(decisions[0]) == "ignored"
    assert service.send("DELETE", "/admin/experiments/test").status_code == 204
    service.create()
    assert [
        other.send("POST", "/reward", {"decision_id": each["decision_id"]}).status_code for each in decisions
    ] == [404] * 2
    assert other.choose(user_id="u")["reason"] == "policy"
    assert service.report()["trials"] == 1


def test_a_reward_counts_after_a_pause_and_goes_to_the_users_trial(service):
    service.create(variants=[{"name": "a", "enabled": False}, "b"])
    service.choose(user_id="u")
    service.patch(variants=[{"name": "a", "enabled": True}], state="paused")
    assert service.choose(user_id="u")["variant"] == "a"
    assert service.reward(experiment="test", user_id="u") == "counted"
    assert service.column("successes") == [0, 1]


def test_a_late_reward_is_kept_once_and_not_learned_from(service):
    service.create(window_seconds=10)
    rewarded, edge, slow = service.choose_many(3)
    service.reward(rewarded)
    service.clock.advance(10)
    assert service.reward(edge) == "counted"
    service.clock.advance(0.001)
    assert [service.reward(each) for each in (slow, slow, rewarded)] == ["late", "late", "duplicate"]
    service.clock.advance(10)
    assert service.reward(rewarded) == "late"
    rows = {
        row["decision_id"]: (row["reward"], row["late_reward"], row["matured"]) for row in service.history()
    }
    assert rows[slow["decision_id"]] == (None, 1, True)
    assert rows[rewarded["decision_id"]] == (1, None, True)
    assert (service.report()["late_rewards"], sum(service.column("successes"))) == (1, 2)
    service.assert_stores_agree()


def test_an_explicit_zero_fails_at_once_and_silence_only_after_the_window(service):
    service.create(variants=["a", {"name": "b", "enabled": False}], window_seconds=60)
    service.reward(service.choose_many(3)[0], reward=0)
    assert (service.column("failures")[0], service.column("pending")[0]) == (1, 2)
    service.clock.advance(61)
    assert (service.column("failures")[0], service.column("pending")[0]) == (3, 0)


def test_rewards_in_any_range_are_reported_in_the_users_units(service):
    service.create(
        variants=["a", {"name": "b", "enabled": False}],
        reward_range=[1, 5],
        missing_reward=2,
        window_seconds=5,
    )
    rated, _ = service.choose_many(2)
    assert service.send("POST", "/reward", {"decision_id": rated["decision_id"]}).status_code == 422
    service.reward(rated, reward=5)
    assert (service.column("observed_rate")[0], service.column("successes")[0]) == (3.5, 1)
    service.clock.advance(6)
    assert (service.column("observed_rate")[0], service.column("successes")[0]) == (3.5, 1.25)
    service.assert_stores_agree()


def test_a_reward_from_a_node_with_a_slow_clock_corrects_a_matured_trial(service):
    service.create(window_seconds=10)
    decision = service.choose_many(5)[0]
    service.clock.advance(12)
    assert sum(service.column("failures")) == 5
    service.clock.advance(-3)
    assert service.reward(decision) == "counted"
    service.clock.advance(3)
    assert [sum(service.column(each)) for each in ("successes", "failures", "pending")] == [1, 4, 0]


def test_a_number_too_large_for_a_float_fails_its_own_item_alone(service):
    service.create()
    item = f'{{"decision_id": "{service.choose()["decision_id"]}", "reward": %s}}'
    bad, good = service.ok("POST", "/reward/batch", data=f'{{"requests": [{item % "1e400"}, {item % 1}]}}')[
        "results"
    ]
    assert (bad["error"]["field"], good["status"]) == ("reward", "counted")


def test_a_decision_takes_a_thousand_rewards(service):
    def send(numbers):
        requests = [{"decision_id": decision["decision_id"], "reward": 1, "event_id": n} for n in numbers]
        results = service.ok("POST", "/reward/batch", {"requests": requests})["results"]
        return [each.get("status") or each["error"]["status"] for each in results]

    service.create(aggregate="sum", reward_range=[0, 5000], window_seconds=10)
    decision, other = service.choose_many(2)
    assert send(range(999)) == ["counted"] * 999
    assert send([5, 999, 1000, 999]) == ["duplicate", "counted", 422, "duplicate"]
    service.drain()
    service.restore_redis({})
    service.drain()
    assert send([1001, 0]) == [422, "duplicate"]
    assert service.reward(other, reward=1, event_id=1001) == "counted"
    service.clock.advance(30)
    assert send([1002]) == ["late"]
    service.drain()
    assert service.sql("SELECT count(*) FROM rewards") == [(1001,)]
    assert service.audit().ok
