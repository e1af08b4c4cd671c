from urllib.parse import quote

import pytest

from tests.support.service import KEYS

pytestmark = pytest.mark.storage


PATH = "/admin/experiments"


def test_creating_fills_in_defaults_and_is_safe_to_repeat(service):
    body = {"name": "test", "variants": ["a", "b"]}
    first = service.send("POST", PATH, body)
    assert first.status_code == 201
    assert first.json["variants"][0] == {
        "name": "a",
        "payload": None,
        "prior": None,
        "enabled": True,
        "weight": 1,
        "label": None,
        "retired": False,
    }
    assert [first.json[each] for each in ("policy", "window_seconds", "reward_range", "state")] == [
        {"name": "tuned_thompson"},
        604800,
        [0, 1],
        "running",
    ]
    current = service.patch(variants=["c"], state="paused")
    for same in (body, first.json, current, body | {"variants": ["a", "b", "c"]}):
        again = service.send("POST", PATH, same)
        assert (again.status_code, again.json) == (200, current)


def test_another_definition_under_one_name_is_409_and_resets_nothing(service):
    service.create(variants=[{"name": "a", "payload": 1}, "b"])
    service.choose_many(10)
    for variants in (["x", "y"], [{"name": "a", "payload": True}, "b"]):
        assert service.send("POST", PATH, {"name": "test", "variants": variants}).status_code == 409
    assert service.report()["trials"] == 10


@pytest.mark.parametrize(
    "patch",
    [
        {"variants": [{"name": "a", "payload": "new"}]},
        {"metric": "click"},
        {"missing_reward": 1},
        {"aggregate": "mean"},
    ],
    ids=str,
)
def test_what_trials_mean_changes_only_before_the_first_one(service, patch):
    for name in ("unused", "test"):
        service.create(name)
    service.choose()  # still in the stream, so only Redis knows of it
    refusal = service.send("PATCH", f"{PATH}/test", patch)
    assert (refusal.status_code, refusal.json["code"]) == (409, "has_trials")
    assert service.choose()["counted"]
    assert service.patch("unused", **patch) != service.ok("GET", f"{PATH}/test") | {"name": "unused"}
    assert service.choose("unused")["counted"]


def test_a_concluded_experiment_runs_again_but_an_archived_one_does_not(service):
    service.create()
    first = service.choose(user_id="u")
    assert service.send("PATCH", f"{PATH}/test", {"state": "concluded"}).status_code == 422
    service.patch(state="concluded", winner="b")
    assert service.patch(state="running")["winner"] is None
    assert service.choose(user_id="u")["decision_id"] == first["decision_id"]
    service.patch(state="archived", winner="b")
    assert service.send("PATCH", f"{PATH}/test", {"state": "running"}).status_code == 409
    assert service.report()["trials"] == 1


def test_deleting_needs_an_archived_or_unused_experiment(service):
    for name in ("unused", "test"):
        service.create(name)
    service.choose()
    assert [
        service.send("DELETE", f"{PATH}/{name}").status_code for name in ("test", "unused", "unused")
    ] == [409, 204, 404]
    assert service.send("POST", "/choose", {"experiment": "unused"}).status_code == 404


def test_the_list_pages_and_filters(service):
    for name in ("b_1", "a", "B-2", "bx1"):
        service.create(name)
    service.patch("a", state="paused")

    def names(query):
        listing = service.ok("GET", f"{PATH}?{query}")
        return [each["name"] for each in listing["experiments"]], listing["next"]

    first, cursor = names("limit=3")
    rest, end = names(f"limit=3&cursor={cursor}")
    assert (sorted(first + rest), end) == (["B-2", "a", "b_1", "bx1"], None)
    assert (names("state=paused")[0], names("q=B_")[0]) == (["a"], ["b_1"])


@pytest.mark.parametrize("user_id", ["plain", "/a//b/", "用户 7", "two\nlines", "50%?#"])
def test_looking_a_user_up_enrols_nobody(service, user_id):
    service.create()
    path = f"{PATH}/test/users/{quote(user_id, safe='')}"
    assert service.send("GET", path).status_code == 404
    decision = service.choose(user_id=user_id)
    assert decision["counted"]
    before_draining = service.ok("GET", path)
    service.drain()
    assert before_draining == service.ok("GET", path) == decision | {"reason": "sticky", "counted": False}


def test_the_log_of_changes_says_what_changed_and_by_which_key(service):
    service.create()
    service.patch(state="paused", variants=["a", "c"])
    service.patch(state="paused")
    created, updated = service.read("changes")["changes"]
    assert (created["action"], updated["action"]) == ("created", "updated")
    assert (updated["fields"]["state"], [each["name"] for each in updated["fields"]["variants"]]) == (
        "paused",
        ["c"],
    )
    assert len(updated["key_fingerprint"]) == 12
    assert updated["key_fingerprint"] not in KEYS.admin[0]


@pytest.mark.parametrize(
    ("key", "statuses"),
    [
        (None, [401, 401, 401]),
        ("wrong-key-of-some-length", [401, 401, 401]),
        (KEYS.client[0], [200, 403, 403]),
        (KEYS.viewer[0], [403, 200, 403]),
        (KEYS.admin[0], [200, 200, 200]),
    ],
)
def test_each_role_may_do_its_own(service, key, statuses):
    service.create()
    calls = [("POST", "/choose", {"experiment": "test"}), ("GET", PATH, None), ("PATCH", f"{PATH}/test", {})]
    assert [service.send(*call, key=key).status_code for call in calls] == statuses
    assert [service.send("GET", path, key=key).status_code for path in ("/healthz", "/readyz")] == [200, 200]


def test_a_payload_with_its_keys_in_another_order_is_the_same_payload(service):
    service.create(variants=[{"name": "a", "payload": {"x": 1, "y": True}}, "b"])
    service.choose()
    turned = [{"name": "a", "payload": {"y": True, "x": 1}}, "b"]
    assert service.send("POST", "/admin/experiments", {"name": "test", "variants": turned}).status_code == 200
    service.patch(variants=turned)
    assert len(service.read("changes")["changes"]) == 1
    changed = {"variants": [{"name": "a", "payload": {"y": 1, "x": 1}}]}
    assert service.send("PATCH", "/admin/experiments/test", changed).status_code == 409


@pytest.mark.parametrize("wrong", [5, 0.5, True, None, ["b"]])
def test_a_variant_of_the_wrong_type_is_blamed_and_not_its_neighbours_payload(service, wrong):
    service.create()
    body = {"name": "test", "variants": [{"name": "a", "payload": 1}, wrong]}
    for method, path in (("POST", PATH), ("PATCH", f"{PATH}/test")):
        assert service.send(method, path, body).json["field"] == "variants[1]"
