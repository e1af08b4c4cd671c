"""Further metrics, and a reward that goes to every experiment."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from tests.support.service import KEYS, client_of, name_in_shard
from tests.support.traffic import play, play_rise
from whicharm.history import rewards
from whicharm.live import keys
from whicharm.live.store import Unavailable

REVENUE = {"name": "revenue", "reward_range": [0, 500], "aggregate": "sum", "clip_rewards": True}
ERROR = {"name": "error", "direction": "lower", "window_seconds": 5}


def metric(service, name, experiment="test"):
    return next(each for each in service.report(experiment)["metrics"] if each["name"] == name)


def refusal(service, method, path, body, **options):
    reply = service.send(method, path, body, **options)
    return reply.status_code, reply.json["field"]


@pytest.mark.storage
@pytest.mark.parametrize("seed", range(2))
def test_every_metric_agrees_with_a_plain_model_through_rebuilds_and_widenings(service, seed, monkeypatch):
    monkeypatch.setattr(rewards, "_PAGE_REWARDS", 7)
    random, trials, stored, statuses = Random(seed), [], {}, Counter()
    service.create(metric="purchase", window_seconds=20, metrics=[REVENUE, ERROR])
    windows, since, high = {"purchase": 20, "revenue": 20, "error": 5}, {}, 500
    for step in range(150):
        service.clock.advance(random.choice([0.01, 0.3, 1.1]))
        now = service.clock()
        trials.append((service.choose(user_id=f"u{step}"), now))
        for _ in range(6):
            user, name = random.randrange(max(0, step - 30), step + 1), random.choice(list(windows))
            (decision, at), event = trials[user], random.choice("xyz") if name == "revenue" else ""
            amount = random.choice([80, 300]) if event else 1
            by_user = {"user_id": f"u{user}", "experiment": random.choice(["test", None])}
            address = random.choice([by_user, {"decision_id": decision["decision_id"]}])
            status = service.reward(metric=name, reward=amount, event_id=event or None, **address)
            statuses[status] += 1
            if at < since.get(name, 0):
                assert status == "ignored"
            elif now - at <= 1000 * windows[name]:
                assert status == ("duplicate" if (user, name, event) in stored else "counted")
            else:
                assert status in ("late", "duplicate")
            if status in ("counted", "late"):
                stored.setdefault((user, name, event), (amount, now - at))
        if step in (40, 120):
            service.drain()
            service.restore_redis({})
            service.drain()
        elif step == 60:
            service.clock.advance(0.01)
            service.patch(metrics=["signup", ERROR | {"window_seconds": 12}])
            windows, since = windows | {"signup": 20, "error": 12}, {"signup": service.clock()}
        elif step == 90:
            service.patch(window_seconds=30, metrics=[{"name": "revenue", "reward_range": [0, high := 600]}])
            windows |= {"purchase": 30, "revenue": 30, "signup": 30}
    service.clock.advance(31)

    rows, counted = service.history(), {}
    for (user, name, _), (amount, delay_ms) in stored.items():
        if delay_ms <= 1000 * windows[name]:
            counted[user, name] = counted.get((user, name), 0) + amount
    assert [row["reward"] for row in rows] == [counted.get((user, "purchase")) for user in range(150)]
    for name in ("revenue", "error", "signup"):
        covered = [user for user, (_, at) in enumerate(trials) if at >= since.get(name, 0)]
        exported = {
            user: row["metrics"][name]["reward"] for user, row in enumerate(rows) if name in row["metrics"]
        }
        assert exported == {user: counted.get((user, name)) for user in covered}
        report = metric(service, name)
        assert report["matured_trials"] == len(covered)
        for variant in report["variants"]:
            own = [
                min(counted.get((user, name), 0), high)
                for user in covered
                if rows[user]["variant"] == variant["name"]
            ]
            assert (variant["trials"], variant["observed_rate"]) == (
                len(own),
                pytest.approx(sum(own) / len(own)),
            )
    assert service.report()["reward_statuses"] == {"not_enrolled": 0, **statuses}
    assert (service.audit().faults, service.sql("SELECT * FROM set_aside")) == ([], [])
    service.assert_stores_agree()


def test_the_policy_learns_from_the_main_metric_alone_and_all_are_compared_alike(service):
    service.create(
        window_seconds=10, min_share=0.1, metrics=["twin", "mirror", {"name": "flip", "direction": "lower"}]
    )
    for _ in range(30):
        decisions = service.choose_many(100)
        best = [
            each for place, each in enumerate(decisions) if place % (2 if each["variant"] == "b" else 9) == 0
        ]
        for name in (None, "twin", "flip"):
            service.reward_many(best, metric=name)
        service.reward_many([each for each in decisions if each["variant"] == "a"], metric="mirror")
        service.clock.advance(0.01)
    service.clock.advance(11)
    report, twin, flip = service.report(), metric(service, "twin"), metric(service, "flip")
    assert service.column("allocation")[1] > 0.85
    for same, main in zip(twin["comparisons"], report["verdict"]["comparisons"], strict=True):
        for field in ("interval", "lift_interval"):  # the three further metrics share one error rate
            (low, high), (main_low, main_high) = same[field], main[field]
            assert low < main_low < main_high < high < low + 1.2 * (main_high - main_low)
        assert same | {"interval": 0, "lift_interval": 0} == main | {"interval": 0, "lift_interval": 0}
    for main, same, flipped in zip(report["variants"], twin["variants"], flip["variants"], strict=True):
        assert [main["rate"], *main["interval"]] == pytest.approx([same["rate"], *same["interval"]])
        assert [main["rate"], *main["interval"]] == pytest.approx([flipped["rate"], *flipped["interval"]])
    higher, lower = twin["comparisons"][0], flip["comparisons"][0]
    assert (higher["beats"], lower["beats"]) == (True, False)
    assert (lower["difference"], lower["lift"]) == pytest.approx(
        (higher["difference"], higher["lift"]), rel=0.05
    )


def test_a_metrics_rate_is_free_of_the_base_rate(service, monkeypatch):
    service.create(variants=["old", "new"], policy="uniform", metrics=["signup"])
    reward_many = service.reward_many
    monkeypatch.setattr(service, "reward_many", lambda some, reward: reward_many(some, metric="signup"))
    play_rise(service)
    old, new = metric(service, "signup")["variants"]
    assert old["observed_rate"] > new["observed_rate"] and new["rate"] > 1.2 * old["rate"]


@pytest.mark.storage
def test_a_main_metric_can_be_better_when_lower(service):
    service.create(
        "lower", direction="lower", reward_range=[0, 10], missing_reward=0, window_seconds=10, goal="decide"
    )
    play(service, {"a": 0.5, "b": 0.1}, 2000, experiment="lower", reward=8)
    service.patch("lower", reward_range=[0, 20])
    service.clock.advance(11)
    report = service.report("lower")
    assert (service.advice("lower"), service.column("allocation", "lower")[1] > 0.9) == (("ship", "b"), True)
    b, pair = report["variants"][1], report["verdict"]["comparisons"][0]
    assert b["interval"][0] < 0.8 < b["interval"][1] < 1.1
    assert pair["beats"] and pair["interval"][0] < -3.2 < pair["interval"][1] < 0
    assert report["gain"]["estimate"] > 0
    assert all(each["interval"][0] < each["rate"] < each["interval"][1] for each in report["base_rate"])
    service.assert_stores_agree("lower")


def test_a_metrics_marks_and_sums_leave_redis_without_the_others(service):
    service.create(window_seconds=100, aggregate="sum", metrics=[REVENUE | {"window_seconds": 1}, "plain"])
    decision = service.choose()
    service.reward(decision, reward=0.25, event_id="e")
    service.reward(decision, metric="revenue", reward=5, event_id="e")
    service.clock.advance(3)
    service.reward(decision, metric="plain")
    own = keys.of_experiment(service.parts.reports.experiment("test").id)
    assert (service.store.command("ZCARD", own.marks), service.store.command("HLEN", own.sums)) == (2, 2)
    assert service.store.command("TTL", own.marks) > 100
    assert [service.reward(decision, reward=0.25, event_id=event) for event in "ef"] == [
        "duplicate",
        "counted",
    ]
    service.assert_stores_agree()


def test_the_csv_has_columns_for_each_metric(service):
    service.create(metrics=[REVENUE])
    service.reward(service.choose(), metric="revenue", reward=700, event_id=1)
    service.clock.advance(1)
    service.patch(metrics=["later"])
    service.reward(service.choose(), metric="later")
    columns = ("reward", "reward:revenue", "matured:revenue", "reward:later", "matured:later")
    assert [[row[column] for column in columns] for row in service.history(format="csv")] == [
        ["", "700.0", "false", "", ""],
        ["", "", "false", "1.0", "false"],
    ]


@pytest.mark.storage
def test_erasing_and_deleting_cover_the_metrics(service):
    service.create(window_seconds=1, metrics=["other"])
    service.reward_many(service.choose_many(30, users="u"), metric="other")
    service.ok("POST", "/admin/erasures", {"user_id": "u1"})
    assert service.reward(user_id="u1", metric="other") == "not_enrolled"
    service.clock.advance(2)
    assert sum(each["rewarded"] for each in metric(service, "other")["variants"]) == 30
    service.patch(state="archived")
    service.send("DELETE", "/admin/experiments/test")
    assert {table.name for table, rows in service.sql_contents().items() if rows} == {
        "changes",
        "installation",
        "shards",
    }


def test_a_metric_that_a_restore_lost_is_set_aside(service):
    service.create()
    decision = service.choose()
    service.drain()
    backup = service.sql_contents()
    service.patch(metrics=["new"])
    service.clock.advance(1)
    service.reward(service.choose(), metric="new")
    service.restore_sql(backup)
    service.drain()
    assert refusal(service, "POST", "/reward", {"decision_id": decision["decision_id"], "metric": "new"}) == (
        422,
        "metric",
    )
    assert (service.choose()["counted"], service.audit().faults) == (True, [])


def test_a_new_metric_is_known_at_once_to_a_worker_with_an_old_copy(service):
    service.create()
    other = service.another_worker()
    assert other.reward(user_id="u", metric="new") == "not_enrolled"
    service.patch(metrics=["new"])
    decisions = [service.choose(user_id=user) for user in "uv"]
    assert other.reward(user_id="u", metric="new") == "counted"
    assert service.another_worker().reward(decisions[1], metric="new") == "counted"


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"metrics": ["reward"]}, "metrics"),
        ({"metrics": ["m", "m"]}, "metrics"),
        ({"metrics": [f"m{number}" for number in range(21)]}, "metrics"),
        ({"metrics": ["a b"]}, "metrics[0]"),
        ({"metrics": [{"name": "m", "reward_range": [5, 9]}]}, "metrics[0].missing_reward"),
        ({"metrics": [{"name": "m", "guardrail": {"tolerance": -1}}]}, "metrics[0].guardrail.tolerance"),
        ({"metrics": [{"name": "m", "window_seconds": 1.5}]}, "metrics[0].window_seconds"),
        ({"metrics": ["m", "n"], "variants": [str(number) for number in range(1000)]}, "metrics"),
    ],
)
def test_a_definition_that_makes_no_sense_is_refused(service, fields, field):
    body = {"name": "test", "variants": ["a", "b"]} | fields
    assert refusal(service, "POST", "/admin/experiments", body) == (422, field)


@pytest.mark.parametrize(
    "change",
    [{"direction": "higher"}, {"aggregate": "sum"}, {"window_seconds": 4}, {"reward_range": [0, 0.5]}],
)
def test_a_metric_keeps_its_meaning_once_there_are_trials(service, change):
    service.create(metrics=["first", ERROR | {"window_seconds": 5.0}])
    decision = service.choose()
    service.clock.advance(4.5)
    service.reward(decision, metric="error")
    patch = {"metrics": [{"name": "error"} | change]}
    assert refusal(service, "PATCH", "/admin/experiments/test", patch) == (
        409,
        f"metrics[1].{next(iter(change))}",
    )


def test_a_public_key_reports_only_public_metrics_and_never_by_user(service):
    service.create(public=True, metrics=[{"name": "click", "public": True}, "refund"])
    service.client = client_of(service.parts.services(replace(KEYS, public=("public-key",))))
    own = {"decision_id": service.choose(user_id="u")["decision_id"]}
    bodies = [own | {"metric": name} for name in ("reward", "click", "refund")] + [
        {"user_id": "u", "metric": "click"}
    ]
    assert [service.send("POST", "/reward", body, key="public-key").status_code for body in bodies] == [
        200,
        200,
        403,
        403,
    ]


class TestARewardToEveryExperiment:
    @pytest.fixture(autouse=True)
    def experiments(self, service):
        service.create("a-main", metric="order", reward_range=[0, 500])
        service.create("b-further", metrics=[REVENUE | {"name": "order"}])
        service.create("c-narrow", metrics=[{"name": "order", "reward_range": [0, 10]}])
        service.create("d-unrelated")
        service.create("e-without-the-user", metric="order")
        for name in ("a-main", "b-further", "c-narrow", "d-unrelated"):
            service.choose(name, user_id="u")
        service.patch("b-further", state="concluded", winner="a")

    def order(self, service, **fields):
        return service.send(
            "POST", "/reward", {"user_id": "u", "metric": "order", "reward": 60, "event_id": 1} | fields
        )

    @pytest.mark.storage
    def test_each_is_credited_once_and_a_refusal_stays_in_its_own_result(self, service):
        for status in ("counted", "duplicate"):
            reply = self.order(service).json
            assert reply["status"] == status
            results = {each["experiment"]: each["status"] for each in reply["results"]}
            assert results == {"a-main": status, "b-further": status, "c-narrow": "ignored"}
            assert reply["results"][2]["error"]["field"] == "reward"
        assert [row["reward"] for row in service.history("a-main")] == [60]
        assert [row["metrics"]["order"]["reward"] for row in service.history("b-further")] == [60]
        assert self.order(service, reward=5).json["status"] == "counted"

    def test_a_batch_keeps_its_order_and_takes_two_round_trips(self, service, monkeypatch):
        self.order(service, user_id="warm-up")
        requests = [
            {"user_id": "stranger", "metric": "order"},
            {"user_id": "u", "metric": "order", "reward": 5, "event_id": 1},
            {"user_id": "u"},
            {"user_id": "u", "experiment": "d-unrelated"},
            {"user_id": "u", "metric": "reward"},
            {"user_id": "u", "metric": "unheard-of"},
        ]
        service.drain()
        trips = service.watch_round_trips(monkeypatch)
        results = service.ok("POST", "/reward/batch", {"requests": requests})["results"]
        assert [(each.get("status"), len(each.get("results", ()))) for each in results] == [
            *[
                ("not_enrolled", 0),
                ("counted", 3),
                (None, 0),
                ("counted", 0),
                ("counted", 3),
                ("not_enrolled", 0),
            ]
        ]
        assert [set(trip) for trip in trips] == [{"recall"}, {"reward"}]

    def test_an_unreachable_or_unloaded_shard_gives_503_and_a_repeat_is_safe(self, service, monkeypatch):
        def run_all(calls):
            return [Unavailable("down") if down in call.keys else working([call])[0] for call in calls]

        service.drain()
        working, down = (
            service.store.run_all,
            keys.of_shard(service.parts.reports.experiment("a-main").shard).stamps,
        )
        with monkeypatch.context() as patch:
            patch.setattr(service.store, "run_all", run_all)
            assert self.order(service).status_code == 503
        service.restore_redis({})
        assert self.order(service).status_code == 503
        service.drain()
        assert [each["status"] for each in self.order(service).json["results"][:2]] == ["counted"] * 2

    def test_an_experiment_made_through_another_worker_is_found_at_once(self, service):
        other, name = service.another_worker(), name_in_shard(3)
        self.order(other)
        service.create(name, metric="order", reward_range=[0, 99])
        service.choose(name, user_id="u")
        assert self.order(other).json["results"][-1] == {"experiment": name, "status": "counted"}
