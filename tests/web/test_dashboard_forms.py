"""Creating and editing through the forms, and acting from a page that has gone stale."""

import re

import pytest

from tests.support.pages import Inputs, mistakes, open_form, page_of, sign_in, token, words
from tests.support.service import KEYS
from tests.support.traffic import play
from whicharm.model.clock import to_datetime
from whicharm.model.definition import Draft, MetricDraft, Variant
from whicharm.plain.labels import LABELS
from whicharm.web.dashboard.definition_form import NOT_ASKED

NEW = {"name": "test", "new_variants.0.name": "a", "new_variants.1.name": "b", "start": ""}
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
    return open_form(service, "/new/earn")(NEW | dict(changes))


def test_the_form_asks_for_every_field_of_a_definition_in_its_own_words(service):
    names = set(Inputs(open_form(service, "/new/earn")({"more": "metrics"}).text).values)
    said_otherwise = "follows_window", "retired"  # by an empty window, and by a button on the page
    for struct, prefix in ((Draft, ""), (Variant, "new_variants.0."), (MetricDraft, "new_metrics.0.")):
        for field in set(struct.__struct_fields__) - {*NOT_ASKED, *said_otherwise}:
            own = f"new_{field}." if field in ("variants", "metrics") else f"{prefix}{field}."
            assert field in LABELS and any(f"{name}.".startswith(own) for name in names)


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
        "new_variants.0.weight": "1",
        "new_variants.1.weight": "3",
        "new_variants.3.weight": "1",
        "new_variants.1.payload": '"Buy now"',
        "new_variants.3.name": "c",
        "new_variants.2.name": "",
        "new_metrics.0.name": "refund",
        "new_metrics.0.direction": "lower",
        "new_metrics.0.guardrail.tolerance": "0%",
    }
    review = open_form(service, "/new/earn")(
        {key: value for key, value in (NEW | changes).items() if key != "start"}
    )
    assert re.search(r"A decision should take about \d+ days", review.text)
    assert service.send("GET", "/admin/experiments/test").status_code == 404
    assert (
        service.client.post("/new/earn", data=Inputs(review.text).values | {"start": ""}).status_code == 303
    )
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
        "new_variants.1.payload": "not JSON",
        "new_metrics.0.name": "",
        "new_metrics.0.guardrail.tolerance": "lots",
    }
    reply = create(service, changes)
    said = mistakes(reply)
    assert reply.status_code == 422 and len(said) == len(changes)
    assert "Range of a reward: highest: Do you mean 1000 or 1? Write 1000 or 1.0000." in said
    assert (
        "Planned visitors: It is for a fixed split. Set “How traffic is shared” to “A fixed split” too."
        in said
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
        assert [each.partition(": ")[0] for each in mistakes(reply)] == ["Range of a reward"]
    else:
        assert definition(service)["reward_range"] == [0, highest]


@pytest.mark.parametrize(
    "text", ["", "\0", "-1", "1" * 40, "{", "<b>", "0001-01-01T00:00+23:00", "x" * 20_000, "0%", "0 days"]
)
def test_no_text_in_any_input_breaks_the_form(service, text):
    service.create(**RICH)
    for path in ("/new/earn", "/experiments/test/edit"):
        values = Inputs(page_of(service, path)).values
        asked = [name for name in values if name not in ("csrf", "seen", "shown")]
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
    assert mistakes(send())[0] == "Variant 3, Name: Fill this in."
    assert [each.partition(":")[0] for each in mistakes(send({"new_variants.0.name": "a"}))] == [
        "Variant 3, Name",
        "Variant 3, Payload",
    ]
    assert send({"new_variants.0.name": "c", "new_variants.0.payload": "3"}).status_code == 303
    assert [each["payload"] for each in definition(service)["variants"]] == [1, 2, 3]


def recreate(service):
    service.send("DELETE", "/admin/experiments/test")
    service.create()


@pytest.mark.parametrize(
    "meanwhile", [recreate, lambda service: service.patch(state="concluded", winner="b")]
)
@pytest.mark.parametrize(
    "action", ["edit", "variants", "disable", "retire", "run", "conclude", "archive", "delete"]
)
def test_no_action_comes_from_an_old_view(service, action, meanwhile):
    service.create()
    form = Inputs(page_of(service, "/experiments/test/edit")).values
    form |= {"winner": "a", "state": "paused", "variant": "a", "new_variants.0.name": "c"}
    meanwhile(service)
    before, reply = definition(service), service.client.post(f"/experiments/test/{action}", data=form)
    assert (reply.status_code, "has changed" in reply.text, definition(service)) == (412, True, before)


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
    assert "bIt is the proven winner. aIt is proven worse than “b”." in words(concluding)
    assert "archived for good 2 hours later" in words(concluding) and "again, later" not in concluding
    assert "Everyone will get “a” for good" in archiving and "worse than “b”" in archiving


def switch(service, variant, verb="disable"):
    """Returns what the page that asks first says, and a function that confirms."""
    path = f"/experiments/test/{verb}?variant={variant}"
    return words(page_of(service, path)), open_form(service, path)


def enabled_names(service):
    return [each["name"] for each in definition(service)["variants"] if each["enabled"]]


def test_disabling_the_winner_is_confirmed_and_the_loser_is_never_called_ahead(service):
    service.create(policy="uniform", window_seconds=60)
    play(service, {"a": 0.1, "b": 0.7}, 1000)
    service.clock.advance(120)
    said, confirm = switch(service, "b")
    assert "It is the proven winner. Everyone will get “a”. It is proven worse" in said
    assert enabled_names(service) == ["a", "b"]
    confirm()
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
        ("running", "c", "Its results stay. Disable"),
    ],
)
def test_a_switch_is_confirmed_with_a_warning_if_it_changes_the_control(service, state, variant, warning):
    service.create(variants=["a", "b", "c"], state=state)
    said, confirm = switch(service, variant)
    assert warning in said and variant in enabled_names(service)
    assert confirm().status_code == 303 and variant not in enabled_names(service)


def test_the_edit_form_cannot_switch_a_variant_and_a_switch_cannot_add_one(service):
    before = service.create()
    open_form(service, "/experiments/test/edit")({"variants.0.enabled": "no"})
    values = Inputs(page_of(service, "/experiments/test/disable?variant=a")).values
    assert service.client.post("/experiments/test/enable", data=values | {"variant": "z"}).status_code == 412
    assert definition(service) == before


def test_a_guardrails_stop_is_shown_and_overruling_it_is_confirmed(service):
    errors = {"name": "errors", "direction": "lower", "guardrail": True}
    service.create("a-calm")
    service.create(variants=["a", "b", "c"], policy="uniform", window_seconds=60, metrics=[errors])
    play(service, dict.fromkeys("abc", 0.3), 900, metrics={"errors": {"a": 0.03, "b": 0.5, "c": 0.03}})
    service.clock.advance(120)
    overview = page_of(service, "/")
    assert "Guardrail stop" in overview and overview.index("/test") < overview.index("/a-calm")
    assert "b stopped by a guardrail" in words(page_of(service))
    said, confirm = switch(service, "b", "enable")
    assert "harms “errors”, and will not disable it again" in said
    assert "b" not in enabled_names(service)
    confirm()
    assert "b harms a guardrail" in words(page_of(service))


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
    return open_form(service, "/new/earn")(
        {key: value for key, value in (NEW | changes).items() if key != "start"}
    )


def test_the_review_allows_for_weights_and_the_end_and_says_what_will_be_final(service):
    def trials(reply):
        return int(re.search(r"([\d,]+) visitors", reply.text)[1].replace(",", ""))

    even = reviewed(service, {"policy": "uniform"})
    end = to_datetime(service.clock() + 40 * 86_400_000)
    uneven = reviewed(
        service,
        {"policy": "uniform", "new_variants.0.weight": "99%", "ends_at": f"{end:%Y-%m-%dT%H:%M}"}
        | {
            "new_variants.0.payload": "1",
            "new_metrics.0.name": "errors",
            "new_metrics.0.guardrail.tolerance": "0%",
        },
    )
    assert trials(uneven) / trials(even) == pytest.approx((1 / 0.99 + 1 / 0.01) / 4, rel=0.06)
    for said in ("end that you have set comes before", "On “errors”, higher is better", "“b” has no payload"):
        assert said in words(uneven.text) and said not in words(even.text)


def test_a_wrong_guess_and_each_wrong_row_are_among_the_mistakes(service):
    rows = {
        f"new_metrics.{at}.{key}": text
        for at in "01"
        for key, text in (("name", at), ("missing_reward", "5"))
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


def marked(reply):
    """Returns the ids of the inputs that have a mistake, once every mistake is found to have an input."""
    ids = re.findall(r'id="([\w.]+)"[^>]*aria-invalid', reply.text)
    assert len(ids) == len(mistakes(reply)) and max(map(len, mistakes(reply))) < 300
    return set(ids)


@pytest.mark.parametrize(
    ("changes", "at_fault"),
    [
        (
            {"new_variants.0.name": "", "new_variants.1.name": ""},
            {"new_variants.0.name", "new_variants.1.name"},
        ),
        ({"new_variants.1.name": "\u200b"}, {"new_variants.1.name"}),
        ({"new_variants.0.name": "é" * 100, "new_variants.1.name": "e\u0301" * 100}, {"new_variants.1.name"}),
        ({"segments": "今" * 100 + "\n" + "今" * 100 + "\u200b"}, {"segments"}),
        ({"new_metrics.0.name": "x", "new_metrics.1.name": "x"}, {"new_metrics.1.name"}),
        ({"new_metrics.0.name": "reward"}, {"new_metrics.0.name"}),
        ({"new_variants.0.enabled": "no", "new_variants.1.enabled": "no"}, {"new_variants.0.enabled"}),
        (
            {"policy": "uniform", "new_variants.0.weight": "60%", "new_variants.1.weight": "30%"},
            {"new_variants.1.weight"},
        ),
        ({"policy": "uniform", "new_variants.0.weight": "90"}, {"new_variants.1.weight"}),
        (
            {"kind": "duel", "new_variants.1.prior.alpha": "1", "new_variants.1.prior.beta": "2"},
            {"new_variants.1.prior.alpha"},
        ),
    ],
)
def test_a_mistake_marks_its_field_and_hides_no_other(service, changes, at_fault):
    assert marked(create(service, changes)) == at_fault
    others = {"min_share": "90%", "ends_at": "2001-01-01T00:00", "planned_trials": "x", "control": "nobody"}
    assert marked(create(service, changes | others)) >= at_fault | others.keys() - {"min_share"}


def test_a_field_that_is_needed_hides_no_other_mistake(service):
    changes = {"direction": "lower", "reward_range.1": "500", "min_share": "90%", "new_variants.1.name": "a"}
    assert marked(create(service, changes)) == {"missing_reward", "min_share", "new_variants.1.name"}


def test_an_edited_payload_is_marked_once_there_are_trials(service):
    service.create(variants=[{"name": "a", "payload": 1}, {"name": "b", "payload": 2}])
    service.choose()
    reply = open_form(service, "/experiments/test/edit")({"variants.1.payload": "3", "min_share": "90%"})
    assert marked(reply) == {"variants.1.payload", "min_share"}


def test_a_variant_added_to_an_uneven_split_is_given_its_share(service):
    service.create(policy="uniform", variants=[{"name": "a", "weight": 90}, {"name": "b", "weight": 10}])
    send = open_form(service, "/experiments/test/variants")
    assert marked(send({"new_variants.0.name": "c"})) == {"new_variants.0.weight"}
    send({"new_variants.0.name": "c", "new_variants.0.weight": "20%"})
    assert [each["weight"] for each in definition(service)["variants"]] == [72, 8, 20]
    assert 'value="72%"' in page_of(service, "/experiments/test/edit")
    send = open_form(service, "/experiments/test/edit")
    assert marked(send({"variants.0.weight": "30"})) == {"variants.0.weight"}
    send({"variants.0.weight": "30 %"})
    assert service.column("allocation") == pytest.approx([0.3, 0.2, 0.5])
    open_form(service, "/experiments/test/edit")({f"variants.{at}.weight": "1" for at in range(3)})
    assert [each["weight"] for each in definition(service)["variants"]] == [1, 1, 1]


@pytest.mark.parametrize(
    ("typed", "payload"), [("“Buy”", "Buy"), ('"Say “hi”"', "Say “hi”"), ("{„a“: 1}", {"a": 1})]
)
def test_a_payload_may_have_a_phones_quotes(service, typed, payload):
    create(service, {"new_variants.0.payload": typed})
    assert definition(service)["variants"][0]["payload"] == payload


@pytest.mark.parametrize(
    ("purpose", "policy", "weights", "guardrails"),
    [
        ("classic", "uniform", [1, 1], 0),
        ("earn", "tuned_thompson", [1, 1], 0),
        ("rollout", "uniform", [90, 10], 1),
    ],
)
def test_a_purpose_fills_in_the_settings_and_folds_the_rest(service, purpose, policy, weights, guardrails):
    assert f'href="/new/{purpose}"' in page_of(service, "/new")
    assert not re.search("<details[^>]* open", page_of(service, f"/new/{purpose}"))
    open_form(service, f"/new/{purpose}")(NEW)
    made = definition(service)
    assert (made["policy"]["name"], [each["weight"] for each in made["variants"]]) == (policy, weights)
    assert [each["guardrail"] for each in made["metrics"]] == [{"tolerance": 0.1}] * guardrails


def test_a_stale_edit_keeps_what_was_typed_and_undoes_nothing(service):
    service.create(variants=["a", "b", "c"])
    send = open_form(service, "/experiments/test/edit")
    service.patch(traffic=0.5, variants=[{"name": "a", "retired": True}, {"name": "b", "label": "Bee"}, "d"])
    refused = send({"description": "Mine", "variants.2.label": "Sea", "new_variants.0.name": "e"})
    assert (refused.status_code, definition(service)["description"]) == (412, "")
    assert service.client.post("/experiments/test/edit", data=Inputs(refused.text).values).status_code == 303
    saved = definition(service)
    assert (saved["description"], saved["traffic"]) == ("Mine", 0.5)
    assert [(each["name"], each["label"]) for each in saved["variants"]] == [
        ("b", "Bee"),
        ("c", "Sea"),
        ("d", None),
        ("e", None),
    ]
