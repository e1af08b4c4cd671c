"""Creating and editing through the forms, and acting from a page that has gone stale."""

import re

import pytest
from whicharm.web.dashboard.labels import LABELS

from tests.support.pages import Inputs, mistakes, open_form, page_of, sign_in, token, words
from tests.support.service import KEYS
from tests.support.traffic import play
from whicharm.model.clock import to_datetime
from whicharm.model.definition import Draft, MetricDraft, Variant
from whicharm.web.dashboard.definition_form import NOT_ASKED

NEW = {"name": "test", "variants.0.name": "a", "variants.1.name": "b", "start": ""}
RICH = {
    "description": "Two\nlines ",
    "variants": [
        {"name": " a", "payload": {"x": [1.125, "é"]}, "weight": 1.125},
        {"name": "b", "label": "Bee"},
    ],
    "policy": "uniform",
    "reward_range": [-5, 1000],
    "window_seconds": 5400,
    "traffic": 0.01125,
    "layer": {"name": "home", "from": 0.1, "to": 0.3},
    "ends_at": "2999-01-01T00:00:30Z",
    "segments": ["x", "y"],
    "metrics": [{"name": "error", "guardrail": True}, {"name": "slow", "window_seconds": 7}],
}


def definition(service, name="test"):
    return service.ok("GET", f"/admin/experiments/{name}")


def create(service, changes=()):
    return open_form(service, "/new")(NEW | dict(changes))


def test_the_form_asks_for_every_field_of_a_definition_in_its_own_words(service):
    names = set(Inputs(open_form(service, "/new")({"more": "metrics"}).text).values)
    said_otherwise = "follows_window", "retired"  # by an empty window, and by a button on the page
    for struct, prefix in ((Draft, ""), (Variant, "variants.0."), (MetricDraft, "metrics.0.")):
        for field in set(struct.__struct_fields__) - {*NOT_ASKED, *said_otherwise}:
            assert field in LABELS and any(f"{name}.".startswith(f"{prefix}{field}.") for name in names)


def test_a_revenue_test_with_a_guardrail_and_weights_is_reviewed_and_then_started(service):
    changes = {
        "metric": "revenue",
        "reward_range.1": "1 500",
        "clip_rewards": "yes",
        "aggregate": "sum",
        "window_seconds": "2 Weeks",
        "policy": "uniform",
        "traffic": "12,5 %",
        "features": "device\r\n\r\n basket ",
        "variants.1.weight": "3",
        "variants.1.payload": '"Buy now"',
        "variants.3.name": "c",
        "variants.2.name": "",
        "metrics.0.name": "refund",
        "metrics.0.direction": "lower",
        "metrics.0.guardrail.tolerance": "0%",
    }
    review = open_form(service, "/new")(
        {key: value for key, value in (NEW | changes).items() if key != "start"}
    )
    assert re.search(r"A decision should take about \d+ days", review.text)
    assert service.send("GET", "/admin/experiments/test").status_code == 404
    assert service.client.post("/new", data=Inputs(review.text).values | {"start": ""}).status_code == 303
    variants = ["a", {"name": "b", "weight": 3, "payload": "Buy now"}, "c"]
    fields = {
        "reward_range": [0, 1500],
        "clip_rewards": True,
        "aggregate": "sum",
        "window_seconds": 14 * 86_400,
    }
    fields |= {"metric": "revenue", "policy": "uniform", "traffic": 0.125, "features": ["device", "basket"]}
    by_api = service.create(
        "other", variants, metrics=[{"name": "refund", "direction": "lower", "guardrail": True}], **fields
    )
    assert definition(service) == by_api | {"name": "test"}


@pytest.mark.parametrize(
    "fields", [RICH, {"policy": {"name": "ucb", "delta": 0.01}, "half_life_seconds": 1.5}]
)
def test_an_edit_changes_only_what_was_typed(service, fields):
    before = service.create(**fields)
    send = open_form(service, "/experiments/test/edit")
    assert send().status_code == 303 and len(service.read("changes")["changes"]) == 1
    assert (
        send(
            {"name": "other", "variants.0.name": "z", "variants.0.label": "Ay", "tolerated_loss": "1%"}
        ).status_code
        == 303
    )
    first, second = before["variants"]
    assert definition(service) == before | {
        "variants": [first | {"label": "Ay"}, second],
        "tolerated_loss": 0.01,
    }


def test_all_mistakes_come_at_once_in_the_forms_words(service):
    changes = {
        "name": "two words",
        "reward_range.1": "1.000",
        "window_seconds": "7",
        "traffic": "0.5",
        "min_share": "90%",
        "planned_trials": "500",
        "ends_at": "2001-01-01T00:00",
        "variants.1.payload": "not JSON",
        "metrics.0.name": "",
        "metrics.0.guardrail.tolerance": "lots",
    }
    reply = create(service, changes)
    said = mistakes(reply)
    assert reply.status_code == 422 and len(said) == len(changes)
    assert "Rewards: highest: Do you mean 1000 or 1? Write 1000 or 1.0000." in said
    assert (
        "Planned trials: It is for a fixed split. Set “How traffic is shared” to “A fixed split” too." in said
    )
    assert not re.search(r"PATCH|\[\d\]|\w_\w|`|Unprocessable", " ".join(said))
    assert Inputs(reply.text).values.items() >= changes.items()
    assert service.ok("GET", "/admin/experiments")["experiments"] == []


@pytest.mark.parametrize(
    ("text", "highest"),
    [
        ("99,5", 99.5),
        ("1,000,000", 1e6),
        ("1.000,5", 1000.5),
        ("1,000.50", 1000.5),
        ("0.125", 0.125),
        ("1000", 1000),
    ]
    + [(each, None) for each in ("1,000", "12.500", "", "-1", "1e999", "nan", "1,00,0", "9" * 500)],
)
def test_a_number_is_read_as_people_write_it_or_else_refused(service, text, highest):
    reply = create(service, {"reward_range.1": text})
    if highest is None:
        assert [each.partition(": ")[0] for each in mistakes(reply)] == ["Rewards"]
    else:
        assert definition(service)["reward_range"] == [0, highest]


@pytest.mark.parametrize(
    "text", ["", "\0", "-1", "1" * 40, "{", "<b>", "0001-01-01T00:00+23:00", "x" * 20_000, "0%", "0 days"]
)
def test_no_text_in_any_input_breaks_the_form(service, text):
    service.create(**RICH)
    for path in ("/new", "/experiments/test/edit"):
        values = Inputs(page_of(service, path)).values
        asked = [name for name in values if name not in ("csrf", "seen")]
        for wrong in (asked[::2], asked[1::3]):
            reply = service.client.post(path, data=values | dict.fromkeys(wrong[:20], text))
            assert reply.status_code == 422 and mistakes(reply) and "<b>" not in reply.text


def test_a_change_to_what_past_trials_mean_is_refused_beside_its_field(service):
    service.create()
    decision = service.choose()
    service.clock.advance(2 * 86_400)
    service.reward(decision)
    said = mistakes(
        open_form(service, "/experiments/test/edit")({"window_seconds": "1 day", "direction": "lower"})
    )
    assert [each.partition(":")[0] for each in said] == ["Which is better", "Wait for a reward"]


@pytest.mark.parametrize("state", ["running", "archived"])
def test_a_name_that_exists_is_taken_even_with_the_same_settings(service, state):
    create(service)
    service.patch(state=state)
    assert mistakes(create(service)) == ["Name: That name is taken."]


def test_a_new_variant_needs_a_payload_where_all_have_one_and_a_name_of_its_own(service):
    service.create(variants=[{"name": "a", "payload": 1}, {"name": "b", "payload": 2}])
    send = open_form(service, "/experiments/test/variants")
    assert mistakes(send()) == ["Name the new variant."]
    assert [each.partition(":")[0] for each in mistakes(send({"variants.2.name": "a"}))] == [
        "Variant 3, Name",
        "Variant 3, Payload",
    ]
    assert send({"variants.2.name": "c", "variants.2.payload": "3"}).status_code == 303
    assert [each["payload"] for each in definition(service)["variants"]] == [1, 2, 3]


def recreate(service):
    service.send("DELETE", "/admin/experiments/test")
    service.create()


@pytest.mark.parametrize(
    "meanwhile", [recreate, lambda service: service.patch(state="concluded", winner="b")]
)
@pytest.mark.parametrize("action", ["edit", "variants", "switch", "run", "conclude", "archive", "delete"])
def test_no_action_comes_from_an_old_view(service, action, meanwhile):
    service.create()
    form = Inputs(page_of(service, "/experiments/test/edit")).values
    form |= {"winner": "a", "state": "paused", "variant": "a", "enabled": "", "variants.2.name": "c"}
    meanwhile(service)
    before, reply = definition(service), service.client.post(f"/experiments/test/{action}", data=form)
    assert (reply.status_code, "This has changed" in reply.text, definition(service)) == (412, True, before)


@pytest.mark.storage
def test_the_api_takes_if_match(service):
    def send(method, tag, path="/admin/experiments/test"):
        body = None if method == "DELETE" else {"name": "test", "description": f"by {tag}"}
        return service.send(method, path, body, headers={"If-Match": tag})

    service.create()
    first = service.send("GET", "/admin/experiments/test").headers["ETag"]
    service.choose(force="a")
    second = send("PATCH", f'"other", W/{first}').headers["ETag"]
    assert second == service.send("GET", "/admin/experiments/test").headers["ETag"] != first
    before = definition(service)
    for stale in (first, "", "nonsense"):
        replies = send("PATCH", stale), send("DELETE", stale), send("POST", stale, "/admin/apply")
        assert {(each.status_code, each.json["code"]) for each in replies} == {(412, "changed")}
    assert definition(service) == before
    assert send("DELETE", second).status_code == 204
    service.create()
    assert [send("DELETE", tag).status_code for tag in (second, "*")] == [412, 204]


def test_a_form_sent_after_the_sign_in_has_ended_says_so(service):
    service.create()
    send = open_form(service, "/experiments/test/archive")
    service.client.post("/sign-out", data={"csrf": token(service.client, "/")})
    assert "Your sign-in has ended, so nothing was changed" in send().text
    assert definition(service)["state"] == "running"


def test_a_second_tab_signs_in_and_a_link_keeps_its_filter(service):
    client = service.client
    wanted = client.get("/?q=a+b&state=paused").location
    second_tab = {"key": KEYS.admin[0], "csrf": token(client, wanted)}
    sign_in(client, KEYS.admin[0])
    assert client.post(wanted, data=second_tab).location == "/?q=a+b&state=paused"
    assert client.post(wanted, data=second_tab | {"key": KEYS.viewer[0]}).status_code == 403


def test_dangerous_actions_say_beforehand_what_the_evidence_says(service):
    service.create(policy="uniform", window_seconds=60, archive_after_seconds=7200)
    play(service, {"a": 0.1, "b": 0.7}, 1000)
    service.clock.advance(120)
    concluding, archiving = (
        page_of(service, f"/experiments/test/{each}") for each in ("conclude", "archive")
    )
    assert Inputs(concluding).values["winner"] == "b"
    assert "bIt is the proven winner. aThe test has shown it to be worse than “b”." in words(concluding)
    assert "archived for good 2 hours later" in words(concluding) and "again later" not in concluding
    assert "Everyone will get “a” for good" in archiving and "worse than “b”" in archiving


def switch(service, variant, enabled=""):
    seen = Inputs(page_of(service, "/experiments/test/edit")).values
    return service.client.post(
        "/experiments/test/switch", data=seen | {"variant": variant, "enabled": enabled}
    )


def enabled_names(service):
    return [each["name"] for each in definition(service)["variants"] if each["enabled"]]


def test_disabling_the_winner_is_confirmed_and_the_loser_is_never_called_ahead(service):
    service.create(policy="uniform", window_seconds=60)
    play(service, {"a": 0.1, "b": 0.7}, 1000)
    service.clock.advance(120)
    asking = switch(service, "b")
    assert "It is the proven winner. Everyone will get “a”. The test has shown it to be worse" in words(
        asking.text
    )
    assert enabled_names(service) == ["a", "b"]
    service.client.post("/experiments/test/switch", data=Inputs(asking.text).values)
    assert enabled_names(service) == ["a"]
    for action in ("conclude", "archive"):
        said = words(page_of(service, f"/experiments/test/{action}"))
        assert "worse than “b”, which is disabled" in said and "ahead" not in said
    assert "Disable a" not in page_of(service) and "One variant left" in page_of(service, "/")


@pytest.mark.parametrize(
    ("state", "variant", "warning"),
    [
        ("paused", "a", "Everyone will get “b”"),
        ("running", "a", "“b” will be the control"),
        ("running", "c", None),
    ],
)
def test_only_a_switch_that_changes_the_control_needs_confirming(service, state, variant, warning):
    service.create(variants=["a", "b", "c"], state=state)
    reply = switch(service, variant)
    assert warning in words(reply.text) if warning else reply.status_code == 303
    assert (variant in enabled_names(service)) == bool(warning)


def test_a_guardrails_stop_is_shown_and_overruling_it_is_confirmed(service):
    errors = {"name": "errors", "direction": "lower", "guardrail": True}
    service.create("a-calm")
    service.create(variants=["a", "b", "c"], policy="uniform", window_seconds=60, metrics=[errors])
    play(service, dict.fromkeys("abc", 0.3), 900, metrics={"errors": {"a": 0.03, "b": 0.5, "c": 0.03}})
    service.clock.advance(120)
    overview = page_of(service, "/")
    assert "Guardrail stop" in overview and overview.index("/test") < overview.index("/a-calm")
    assert "errors is harmed by “b” (disabled)." in words(page_of(service))
    asking = switch(service, "b", "yes")
    assert "harms errors, and will not disable it again" in words(asking.text)
    assert "b" not in enabled_names(service)
    service.client.post("/experiments/test/switch", data=Inputs(asking.text).values)
    assert "“b” (enabled all the same)" in words(page_of(service))


def test_the_time_to_archiving_runs_from_the_first_conclusion(service):
    service.create(state="concluded", winner="a")
    due = to_datetime(service.clock() + 50 * 86_400_000)
    service.clock.advance(40 * 86_400)
    send = open_form(service, "/experiments/test/edit")
    assert "That time has passed" in mistakes(send({"archive_after_seconds": "30 days"}))[0]
    assert send({"archive_after_seconds": "50 days"}).status_code == 303
    assert f"archived for good on {due:%Y-%m-%d %H:%M}" in page_of(service, "/experiments/test/conclude")
    service.patch(state="archived")
    for action in ("conclude", "archive", "variants"):
        assert service.client.get(f"/experiments/test/{action}").location == "/experiments/test"


def reviewed(service, changes):
    return open_form(service, "/new")(
        {key: value for key, value in (NEW | changes).items() if key != "start"}
    )


def test_the_review_allows_for_weights_and_the_end_and_says_what_will_be_final(service):
    def trials(reply):
        return int(re.search(r"([\d,]+) trials", reply.text)[1].replace(",", ""))

    even = reviewed(service, {"policy": "uniform"})
    end = to_datetime(service.clock() + 40 * 86_400_000)
    uneven = reviewed(
        service,
        {"policy": "uniform", "variants.0.weight": "99", "ends_at": f"{end:%Y-%m-%dT%H:%M}"}
        | {"variants.0.payload": "1", "metrics.0.name": "errors", "metrics.0.guardrail.tolerance": "0%"},
    )
    assert trials(uneven) / trials(even) == pytest.approx((1 / 0.99 + 1 / 0.01) / 4, rel=0.06)
    for said in ("end that you have set comes before", "errors is shown to be lower", "“b” has no payload"):
        assert said in words(uneven.text) and said not in words(even.text)


def test_a_wrong_guess_and_each_wrong_row_are_among_the_mistakes(service):
    rows = {
        f"metrics.{at}.{key}": text for at in "01" for key, text in (("name", at), ("missing_reward", "5"))
    }
    said = mistakes(reviewed(service, rows | {"guess.visitors": "lots"}))
    assert [each.partition(":")[0] for each in said] == [
        "Metric 1, Worth of no reward",
        "Metric 2, Worth of no reward",
        "New visitors a day",
    ]


def test_editing_a_list_keeps_the_spelling_of_its_other_names(service):
    service.create(features=["device ", "x"])
    open_form(service, "/experiments/test/edit")({"features": "device\r\nx\r\ny"})
    assert definition(service)["features"] == ["device ", "x", "y"]
