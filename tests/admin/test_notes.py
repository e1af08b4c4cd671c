"""Tags and the description: what was learned can be written down and found, also once archived."""

import re
from urllib.parse import urlencode

import pytest

from tests.support.pages import Inputs, mistakes, open_form, page_of

PATH = "/admin/experiments"


def found(service, q, **more):
    return [
        each["name"] for each in service.ok("GET", f"{PATH}?{urlencode({'q': q, **more})}")["experiments"]
    ]


@pytest.mark.parametrize("engines", ["single-sqlite", "single-postgres"])
def test_a_search_takes_its_text_literally_in_any_letter_case(service):
    service.create("a", description="Lifted orders by 5%.\nSee C:\\notes/q3", tags=["Größe", "mobile web"])
    service.create("b", description='By 50 orders, said "ÉMILE"', tags=["snake_case", "İstanbul", "ΟΔΟΣ"])
    service.create("Snake-case", tags=["料金ページ"])
    expected = {
        "a": ["5%", "%", "\\", "/", "GRÖSSE", "gro\u0308ße", "5%. see", " Mobile  Web "],
        "b": ["e_c", "_", "émile", '"', "istanbul", "οδος"],
        "Snake-case": ["snake-", "ﾍﾟｰｼﾞ"],
        None: ["%%", "'", "größe mobile", "größe\nmobile", "tags", "running"],
    }
    for name, texts in expected.items():
        assert {q: found(service, q) for q in texts} == dict.fromkeys(texts, [name] if name else [])
    assert (found(service, "ORDERS"), found(service, "orders", cursor="a")) == (["a", "b"], ["b"])


@pytest.mark.parametrize("state", ["running", "paused", "concluded", "archived"])
def test_notes_change_in_any_state_and_nothing_else_does(service, state):
    original = {"name": "test", "variants": ["a", "b"], "tags": ["old"], "window_seconds": 60}
    service.ok("POST", PATH, original)
    service.reward_many(service.choose_many(20)[:5])
    before = service.patch(state=state, winner="b" if state == "concluded" else None)
    service.clock.advance(100)
    report, served = service.report(), service.choose(force="b")["variant"]
    notes = {"tags": ["pricing", "lost"], "description": "Nobody cared."}
    assert service.patch(**notes) == before | notes
    assert [found(service, q, state=state) for q in ("old", "lost", "CARED")] == [[], ["test"], ["test"]]
    assert service.read("changes")["changes"][-1]["fields"] == notes
    assert service.ok("POST", "/admin/apply", original | {"tags": []})["after"] == before | notes | {
        "tags": []
    }
    assert service.send("POST", PATH, original).status_code == 200
    assert service.report()["variants"] == report["variants"]
    assert service.choose(force="b")["variant"] == served and service.audit().ok
    mixed = service.send("PATCH", f"{PATH}/test", {"tags": ["more"], "traffic": 0.5})
    assert (mixed.status_code, found(service, "more")) == (
        (409, []) if state == "archived" else (200, ["test"])
    )


def test_bad_tags_are_refused(service):
    service.create(tags=[f"tag{number}" for number in range(20)])
    for tags, cause in [
        (list("abcdefghijklmnopqrstu"), "at most 20"),
        (["a", "a"], "more than once"),
        (["a", "a "], "differ only in spaces"),
        ([" "], "blank"),
        (["x" * 101], "100"),
        (["two\nlines"], "control characters"),
        ("pricing", "array"),
    ]:
        reply = service.send("PATCH", f"{PATH}/test", {"tags": tags})
        assert (reply.status_code, reply.json["field"][:4], cause in reply.json["detail"]) == (
            422,
            "tags",
            True,
        )


def test_the_dashboard_edits_shows_and_finds_the_notes_of_an_archived_experiment(service):
    service.create("other")
    service.create()
    service.patch(state="archived")
    path, tag, lesson = "/experiments/test/edit", "<b>R&D", "It lost. " * 100 + "The end."
    assert f'href="{path}"' in page_of(service)
    assert Inputs(page_of(service, path)).values.keys() == {"csrf", "seen", "shown", "description", "tags"}
    assert mistakes(open_form(service, path)({"tags": "a\r\na"})) == ["Tags: It has 'a' more than once."]
    for change in ({"tags": f"{tag}\r\nq3"}, {"description": lesson}):
        assert open_form(service, path)(change).status_code == 303
    page = page_of(service)
    assert lesson in page and tag not in page and "“Tags” set to “&lt;b&gt;R&amp;D”, “q3”" in page
    link = re.search(r'class="badge tag" href="([^"]*)">&lt;b&gt;R&amp;D<', page)[1]
    assert re.findall(r'href="/experiments/(\w+)"', page_of(service, link)) == ["test"]
