"""A key with a scope learns and changes nothing outside it. The routes come from the OpenAPI document."""

import json
import re
import shutil
from contextlib import ExitStack, closing
from fnmatch import fnmatchcase
from functools import partial
from random import Random

import fakeredis
import pytest
from flask import Blueprint

from tests.support.pages import mistakes, sign_in, token, words
from tests.support.service import Service
from tests.support.traffic import play
from whicharm.live.store import Store
from whicharm.model.access import scope_of
from whicharm.web import app
from whicharm.web.api import admin
from whicharm.web.messages import Head
from whicharm.web.openapi.document import document

SCHEMAS = document()["components"]["schemas"]
# The document's examples name the first two. The others nearly match the scope `team_a-*`.
OUTSIDE = ("checkout", "old-banner", "Team_a-1", "teamxa-1", "x-team_a-1")
INSIDE = {"checkout": "team_a-1", "old-banner": "team_a-2"}
ROLES = ("public", "client", "viewer", "admin")
RANDOM = re.compile(
    r'(?<="decision_id":")[^"]+|(?<="key_fingerprint":")\w+|(?<="next":")\d+|(?<=value=")[0-9a-f-]{20,}'
)


@pytest.fixture
def twins(tmp_path, sqlite_template):
    """Two services with the same inside the scope. Only the first has anything outside it."""
    with ExitStack() as stack:
        services = []
        for name in ("full", "bare"):
            url = f"sqlite:///{shutil.copy(sqlite_template, tmp_path / name)}"
            service = stack.enter_context(
                closing(Service(url, Store(partial(fakeredis.FakeRedis, server=fakeredis.FakeServer()))))
            )
            service.secrets = {role: service.key(role, role, "team_a-*") for role in ROLES}
            service.create("team_a-2")
            service.create("team_a-1", ["old", "new"], public=True, overrides={"qa": "new"})
            service.inside_id = service.choose("team_a-1", user_id="u42")["decision_id"]
            services.append(service)
        full, bare = services
        for name in OUTSIDE:
            full.create(name, ["old", "new"], public=True)
        full.outside_id = full.choose("checkout", user_id="u42", defer=True)["decision_id"]
        for name in OUTSIDE[2:]:
            full.choose(name, user_id="u42")
        full.choose("checkout", user_id="u7")
        full.key("leaver")
        full.ok("POST", "/admin/erasures", {"user_id": "gone"})
        bare.outside_id = full.outside_id  # which it never issued
        for service in services:
            service.drain()
        yield services


def outside(service):
    """Returns all that SQL holds apart from the scope's experiments, once it has what Redis had."""
    service.drain()
    contents = {table.name: rows for table, rows in service.sql_contents().items()}
    ours = {row["experiment_id"] for row in contents["changes"] if row["experiment"] in INSIDE.values()}
    contents["named_keys"] = [dict(row, last_used_at_ms=None) for row in contents["named_keys"]]
    return {
        name: [row for row in rows if row.get("experiment_id", row.get("id")) not in ours]
        for name, rows in contents.items()
        if name != "shards"
    }


def bodies(operation):
    """Yields the example, and then the other ways in which its schema lets a request reach an experiment."""
    if "requestBody" not in operation:
        yield None
        return
    content = operation["requestBody"]["content"]["application/json"]
    example, fields = content["example"], SCHEMAS[content["schema"]["$ref"].rpartition("/")[2]]["properties"]
    yield example
    if is_batch := "requests" in fields:
        fields = SCHEMAS[fields["requests"]["items"]["$ref"].rpartition("/")[2]]["properties"]
    for item in (
        {"decision_id": "DECISION_ID"},
        {"user_id": "u42", "metric": "reward"},
        {"experiment": "checkout", "force": "new"},
        {"experiment": "team_a-1", "user_id": "u42", "anonymous_id": "u7"},
        {"user_id": "u42", "anonymous_id": "u7", "metric": "reward"},
        {"context": {"targetingKey": "u42", "anonymous_id": "u7"}},
    ):
        if item.keys() <= fields.keys():
            yield {"requests": [item]} if is_batch else item


def requests_of(path, operation):
    parameters = operation["parameters"]
    path = path.format(**{each["name"]: each["example"] for each in parameters if each["in"] == "path"})
    names = {each["name"] for each in parameters if each["in"] == "query"}
    queries = {"experiment": "checkout", "q": "checkout", "limit": 1, "dry_run": "true"}
    for query in ("", *(f"?{name}={value}" for name, value in queries.items() if name in names)):
        for body in bodies(operation):
            yield path + query, json.dumps(body)


def answer(service, method, path, body, role, is_inside=False):
    body = body.replace("DECISION_ID", service.inside_id if is_inside else service.outside_id)
    for name, own in INSIDE.items() if is_inside else ():
        path, body = path.replace(name, own), body.replace(name, own)
    reply = service.send(method.upper(), path, json.loads(body), key=service.secrets[role])
    return reply.status_code, RANDOM.sub("", reply.text)


def test_no_call_of_the_api_tells_or_changes_anything_outside_the_scope(twins):
    full, untouched = twins[0], outside(twins[0])
    for path, methods in document()["paths"].items():
        for method, operation in methods.items():
            for role in operation["x-roles"]:
                for request in requests_of(path, operation):
                    with_others, alone = (answer(service, method, *request, role) for service in twins)
                    assert with_others == alone, (method, request, role)
                    assert operation["x-takes-scoped-keys"] or alone[0] == 403, (method, request, role)
            for service in twins:
                service.drain()
            assert outside(full) == untouched, (method, path)


def test_each_call_works_inside_the_scope_unless_the_document_says_that_it_needs_none(twins):
    service = twins[0]
    for path, methods in document()["paths"].items():
        for method, operation in methods.items():
            if operation["operationId"] != "createExperiment":  # the name is taken
                status, text = answer(service, method, *next(requests_of(path, operation)), "admin", True)
                assert (status < 300 and '"error"' not in text) == operation["x-takes-scoped-keys"], text
    assert (
        service.send(
            "POST",
            "/admin/experiments",
            {"name": "team_a-3", "variants": ["a", "b"]},
            key=service.secrets["admin"],
        ).status_code
        == 201
    )


def test_no_page_of_the_dashboard_tells_or_changes_anything_outside_the_scope(twins):
    full, untouched = twins[0], outside(twins[0])
    form = {"state": "paused", "winner": "new", "variant": "new", "start": ""}
    form |= {"name": "checkout", "role": "admin", "new_variants.0.name": "a", "new_variants.1.name": "b"}
    form["seen"] = full.parts.reports.experiment("checkout").etag
    for service in twins:
        sign_in(service.client, service.secrets["admin"])
    rules = [
        rule
        for rule in full.app.url_map.iter_rules()
        if re.match(r"dashboard\.(?!sessions|plotly)", rule.endpoint)
    ]
    assert len(rules) >= 15
    for rule in rules:
        path = rule.rule.replace("<name>", "checkout").replace("<key_name>", "leaver")
        path = re.sub(r"<any\((\w+).*>", r"\1", path)
        for method in rule.methods - {"HEAD"}:
            replies = [
                service.client.open(path, method=method, data=form | {"csrf": token(service.client, "/")})
                for service in twins
            ]
            with_others, alone = ((reply.status_code, RANDOM.sub("", reply.text)) for reply in replies)
            assert with_others == alone, (method, path)
            assert (alone[0] == 403) == (path not in ("/", "/new", "/new/classic", "/changes")), (
                method,
                path,
            )
    assert outside(full) == untouched
    assert "team_a-1" in full.client.get("/").text and "/keys" not in full.client.get("/").text
    refused = full.client.post("/new/earn", data=form | {"csrf": token(full.client, "/")})
    assert mistakes(refused) == ["Name: It must match team_a-*, which is your key's scope."]
    assert full.client.get("/experiments/team_a-1").status_code == 200


def test_a_new_route_is_closed_to_scoped_keys(service, monkeypatch):
    def with_one_more(services, make=admin.blueprint) -> Blueprint:
        (routes := make(services)).add_url_rule("/everything", "everything", lambda: "all")
        return routes

    monkeypatch.setattr(admin, "blueprint", with_one_more)
    client = app.create(service.services).test_client()
    keys = service.key("whole", "viewer"), service.key("part", "viewer", "*")
    replies = [client.get("/admin/everything", headers={"Authorization": f"Bearer {key}"}) for key in keys]
    assert [each.status_code for each in replies] == [200, 403]


@pytest.mark.storage
def test_lists_sums_and_the_log_go_by_the_same_patterns_as_decisions(service):
    random = Random(3)
    names = {"a" + "".join(random.choices("aAb_.-", k=random.randint(0, 3))) for _ in range(14)}
    for name in names:
        service.create(name)
        service.choose(name)
    service.drain()
    sizes = set()
    for number in range(16):
        patterns = [
            random.choice("a*") + "".join(random.choices("aAb_.**", k=random.randint(0, 2))) for _ in range(2)
        ]
        read = partial(service.ok, key=service.key(f"key{number}", "admin", *patterns))
        wanted = {name for name in names if any(fnmatchcase(name, each) for each in patterns)}
        assert {each["name"] for each in read("GET", "/admin/experiments")["experiments"]} == wanted
        assert {each["experiment"] for each in read("GET", "/admin/changes")["changes"]} == wanted
        assert {each["key"] for each in read("POST", "/ofrep/v1/evaluate/flags", {})["flags"]} == wanted
        summary = read("GET", "/admin/summary")
        assert summary["experiments"] == summary["trials"] == len(wanted)
        sizes.add(len(wanted))
    assert len(sizes) > 4


def test_the_gain_is_summed_within_the_scope(service):
    service.create(window_seconds=60, min_share=0.2, reward_range=[0, 50])
    play(service, {"a": 0.1, "b": 0.6}, 1000, reward=20)
    service.clock.advance(120)
    assert service.report()["gain"]["estimate"] is not None
    keys = [service.key(name, "viewer", name) for name in ("test", "other")]
    assert [len(service.ok("GET", "/admin/summary", key=key)["gain_by_range"]) for key in keys] == [1, 0]


@pytest.mark.parametrize("is_overloaded", [False, True])
def test_calls_with_different_scopes_share_a_round_trip_and_keep_their_own(
    service, monkeypatch, is_overloaded
):
    for name in "ab":
        service.create(name)
        service.choose_many(1000, name)
        service.choose(name)
    handler, body = (
        service.services.handler,
        json.dumps({"requests": [{"experiment": name} for name in "ab"]}),
    )
    headers = [{b"authorization": f"Bearer {service.key(name, 'client', name)}".encode()} for name in "ab"]
    calls = [(handler.admit(Head("POST", "/choose/batch", b"", each, "")), body.encode()) for each in headers]
    trips = service.watch_round_trips(monkeypatch)
    replies = service.parts.confirmer.finish(handler.answer(calls, is_overloaded))
    results = [
        each.get("reason") or each["error"]["code"]
        for reply in replies
        for each in json.loads(reply.body)["results"]
    ]
    reason = "fallback" if is_overloaded else "policy"
    assert results == [reason, "out_of_scope", "out_of_scope", reason]
    assert trips == ([] if is_overloaded else [["choose", "choose"]])


def test_a_reward_to_every_experiment_follows_links_and_stays_in_the_scope(service):
    for name in ("ours", "theirs"):
        service.create(name, metrics=[{"name": "revenue", "reward_range": [0, 100]}])
        service.choose(name, anonymous_id="device")
    service.ok("POST", "/identify", {"user_id": "account", "anonymous_id": "device"})
    order = {"user_id": "account", "metric": "revenue", "reward": 25.5}
    ours = service.ok("POST", "/reward", order, key=service.key("shop", "client", "ours"))
    assert ours["results"] == [{"experiment": "ours", "status": "counted"}]
    assert [each["status"] for each in service.ok("POST", "/reward", order)["results"]] == [
        "duplicate",
        "counted",
    ]


def test_a_clash_in_a_layer_names_only_an_experiment_in_the_scope(service):
    service.create("secret", layer={"name": "home", "from": 0.125, "to": 0.375})
    service.create("ours-1", layer={"name": "home", "from": 0.5, "to": 0.75})
    key = service.key("ana", "admin", "ours-*")
    details = []
    for start in (0.25, 0.625):
        body = {
            "name": "ours-2",
            "variants": ["a", "b"],
            "layer": {"name": "home", "from": start, "to": start + 0.1},
        }
        refusal = service.send("POST", "/admin/apply", body, key=key).json
        assert refusal["code"] == "layer_overlap"
        details.append(refusal["detail"])
    assert not re.search(r"secret|\d", details[0]) and "'ours-1' holds 0.5 to 0.75" in details[1]


def test_an_empty_scope_says_so_on_the_dashboard(service):
    service.create()
    sign_in(service.client, service.key("ana", "viewer", "growth-*"))
    assert "No experiment is in your key's scope yet: growth-*." in words(service.client.get("/").text)


def test_a_pattern_with_many_stars_does_not_backtrack():
    assert not scope_of(("a*" * 63 + "b",)).has("a" * 256)
