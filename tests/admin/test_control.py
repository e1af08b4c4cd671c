"""The control, by name."""

import pytest

from tests.support.pages import mistakes, open_form, words

PATH = "/admin/experiments"


@pytest.mark.parametrize(
    ("variants", "stated", "control"),
    [
        (["a", "b"], None, "a"),
        (["treatment", "control"], None, "control"),
        (["a", "b", "CONTROL"], None, "CONTROL"),
        (["a", "control", "b"], "b", "b"),
    ],
)
def test_it_is_served_whenever_nothing_is_drawn(service, variants, stated, control):
    assert service.create(variants=variants, control=stated, traffic=0)["control"] == control
    assert [service.choose(user_id="u")[field] for field in ("variant", "reason")] == [control, "excluded"]
    service.patch(state="paused")
    flag = service.ok("POST", "/ofrep/v1/evaluate/flags/test", {"context": {"targetingKey": "u"}})
    assert service.choose()["variant"] == flag["variant"] == control
    roster = service.parts.reports.experiment("test").roster
    assert roster.names[roster.control] == control


def test_the_first_enabled_variant_stands_in_while_it_is_disabled(service):
    service.create(variants=["a", "b", "control"], state="paused")
    for enabled, served in ((False, "a"), (True, "control")):
        assert service.patch(variants=[{"name": "control", "enabled": enabled}])["control"] == "control"
        assert service.choose()["variant"] == served


def test_it_moves_only_when_told_to(service):
    service.create()
    service.choose_many(5)
    assert service.patch(variants=["control"], control=None)["control"] == "a"
    body = {"name": "test", "variants": ["a", "b", "control"]}
    assert service.send("POST", PATH, body).status_code == 200
    assert service.send("POST", PATH, body | {"control": "control"}).status_code == 409
    assert service.ok("POST", "/admin/apply", body)["action"] == "unchanged"
    assert service.send("PATCH", f"{PATH}/test", {"control": "c"}).json["field"] == "control"
    service.patch(control="b", state="paused")
    assert (service.choose()["variant"], service.report()["trials"]) == ("b", 5)


def test_the_dashboard_sets_it_and_says_so(service):
    new = {"name": "test", "new_variants.0.name": "a", "new_variants.1.name": "b", "control": "b"}
    new |= {"aggregate": "mean", "delivery_seconds": "2 days"}
    review = words(open_form(service, "/new/earn")(new).text)
    for note in ("“b” is the control", "an average for each event", "up to 2 days late"):
        assert note in review
    assert len(mistakes(open_form(service, "/new/earn")(new | {"control": "c"}))) == 1
    open_form(service, "/new/earn")(new | {"start": ""})
    open_form(service, "/experiments/test/edit")({"control": "a", "delivery_seconds": "3 days"})
    page = words(service.client.get("/experiments/test").text)
    assert "“Control” set to “a”" in page and "“Wait for its delivery” set to 3 days" in page
