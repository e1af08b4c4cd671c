"""The document against the routes that it describes."""

import json
import re
from dataclasses import replace

import fakeredis
import pytest
import schemathesis

from tests.support.service import KEYS, Service
from whicharm.live.store import Store
from whicharm.web.openapi import page
from whicharm.web.openapi.document import document

WITH_PUBLIC = replace(KEYS, public=("public-key-for-tests",))
CALLS = [(method, path) for path, methods in document()["paths"].items() for method in methods]
SCHEMAS = document()["components"]["schemas"]


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.service.KEYS", WITH_PUBLIC)
    service = Service(f"sqlite:///{tmp_path}/history.db", Store(fakeredis.FakeRedis))
    yield service
    service.close()


def test_the_document_is_open_and_valid_openapi_3_1(service):
    served = service.ok("GET", "/openapi.json", key=None)
    assert served["openapi"] == "3.1.0"
    schemathesis.openapi.from_dict(served).validate()
    assert set(re.findall(r'"#/components/schemas/(.*?)"', json.dumps(served))) == set(SCHEMAS)


def test_it_has_every_route_of_the_api_and_no_other(service):
    routes = {
        (method.lower(), re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule.rule))
        for rule in service.app.url_map.iter_rules()
        if rule.endpoint.partition(".")[0] not in ("dashboard", "openapi", "static")
        for method in rule.methods - {"HEAD", "OPTIONS"}
    }
    assert routes == set(CALLS)


@pytest.mark.parametrize(("method", "path"), CALLS)
def test_the_example_works_with_the_stated_roles_and_no_other(service, method, path):
    operation = document()["paths"][path][method]
    in_path = {each["name"]: each["example"] for each in operation["parameters"] if each["in"] == "path"}
    body = operation.get("requestBody") and operation["requestBody"]["content"]["application/json"]["example"]
    service.create("checkout", ["old", "new"])
    service.patch("checkout", public=True)
    service.create("old-banner")
    service.key("leaver")
    body = json.loads(
        json.dumps(body).replace("DECISION_ID", service.choose("checkout", user_id="u42")["decision_id"])
    )
    for role in (None, "public", "client", "viewer", "admin"):
        key = role and getattr(WITH_PUBLIC, role)[0]
        status = service.send(method.upper(), path.format(**in_path), body, key=key).status_code
        if (role, path) == ("public", "/reward"):
            assert status == 403, "The example names a user, which a public key may not"
        elif role in operation["x-roles"] or not operation["security"]:
            assert status in (200, 201, 204), role
        else:
            assert status == (403 if role else 401), role
        assert str(status) in operation["responses"]


@pytest.mark.parametrize(
    ("schemas", "fields"),
    [
        ("Draft Definition Patch", "control delivery_seconds"),
        ("MetricDraft MetricDefinition MetricPatch", "delivery_seconds"),
        ("VariantReport MetricVariant", "rewarded lift lift_interval"),
        ("Verdict", "horizon_seconds last_trial_at"),
        ("MetricReport", "retracted"),
        ("Row MetricRow", "occurred_at events"),
    ],
)
def test_it_says_what_the_fields_of_results_and_metrics_mean(schemas, fields):
    for schema in schemas.split():
        for field in fields.split():
            assert "description" in SCHEMAS[schema]["properties"][field], (schema, field)


def test_it_has_nothing_that_client_generators_misread():
    assert '"items": false' not in json.dumps(document())
    fields = [field for schema in SCHEMAS.values() for field in schema["properties"].values()]
    assert not any("default" in field for field in fields)
    assert SCHEMAS["Draft"]["properties"]["reward_range"]["description"].endswith("Default: `[0.0, 1.0]`.")


def test_a_patch_may_hold_any_field_of_a_definition_and_has_no_defaults():
    patch = SCHEMAS["Patch"]
    assert patch["properties"].keys() == SCHEMAS["Definition"]["properties"].keys()
    assert (patch["required"], patch["additionalProperties"]) == ([], False)
    assert not any("Default:" in each.get("description", "") for each in patch["properties"].values())


@pytest.mark.parametrize(
    ("field", "kind", "limits"),
    [
        ("window_seconds", "integer", ["1 to 7,776,000"]),
        ("reward_range", "[number, number]", ["each -1e15 to 1e15"]),
        ("ends_at", "date-time or null", []),
        ("aggregate", "first mean sum", []),
        (
            "variants",
            "list of (string or Variant)",
            ["2 to 2,000 items", "each 1 to 300 characters, text without control characters"],
        ),
    ],
)
def test_types_and_limits_are_put_in_words(field, kind, limits):
    schema = SCHEMAS["Draft"]["properties"][field]
    assert (page.type_of(schema).striptags(), page.limits(schema)) == (kind, limits)


def test_the_page_is_open_and_links_to_every_call_and_object(service):
    page = service.send("GET", "/docs", key=None)
    assert (page.status_code, page.mimetype) == (200, "text/html")
    anchors = re.findall(r' id="(.*?)"', page.text)
    calls = {document()["paths"][path][method]["operationId"] for method, path in CALLS}
    assert len(set(anchors)) == len(anchors)
    assert calls | set(SCHEMAS) <= set(anchors)
    assert calls <= set(re.findall(r'href="#(.*?)"', page.text)) <= set(anchors)
    assert "Default: <code>604800</code>." in page.text
    assert "Without <code>user_id</code>, every call" in page.text


@pytest.mark.parametrize("query", ["state=null", "state=running&state=paused"])
def test_a_query_that_the_document_rules_out_is_refused(service, query):
    refusal = service.send("GET", f"/admin/experiments?{query}")
    assert (refusal.status_code, refusal.json["field"]) == (422, "state")


def test_a_whole_float_is_an_integer_as_in_json_schema(service):
    variants = ["a", {"name": "b", "payload": 2.0}]
    made = service.create("test", variants, window_seconds=60.0, policy={"name": "ucb", "horizon": 1e3})
    kept = [made["window_seconds"], made["policy"]["horizon"], made["variants"][1]["payload"]]
    assert json.dumps(kept) == "[60, 1000, 2.0]"
    assert service.choose(user_id=42.0)["decision_id"] == service.choose(user_id="42")["decision_id"]
    for inexact in (42.5, 2.0**53):
        refusal = service.send("POST", "/choose", {"experiment": "test", "user_id": inexact})
        assert (refusal.status_code, refusal.json["field"]) == (422, "user_id")
