FILE = {
    "name": "test",
    "variants": ["a", "b", "c"],
    "policy": "uniform",
    "metrics": [{"name": "error", "guardrail": True}],
}


def apply(service, body=FILE, query="", **fields):
    return service.send("POST", f"/admin/apply{query}", body | fields)


def enabled(reply):
    return [variant["enabled"] for variant in reply.json["after"]["variants"]]


def test_a_file_creates_and_then_changes_only_what_it_names_and_never_the_state(service):
    assert [apply(service).json["action"] for _ in range(2)] == ["created", "unchanged"]
    service.patch(state="concluded", winner="b", traffic=0.5)
    reply = apply(service, state="running", winner=None, description="From git").json
    assert (reply["action"], reply["after"]) == ("updated", reply["before"] | {"description": "From git"})
    assert (reply["after"]["state"], reply["after"]["traffic"]) == ("concluded", 0.5)


def test_an_unlisted_variant_is_disabled_and_comes_back_only_when_told_to(service):
    apply(service)
    assert enabled(apply(service, variants=["a", "b"])) == enabled(apply(service)) == [True, True, False]
    assert enabled(apply(service, {"name": "test", "traffic": 0.5})) == [True, True, False]
    assert enabled(apply(service, variants=["a", {"name": "c", "enabled": True}])) == [True, False, True]
    assert apply(service, metrics=[]).json["after"]["metrics"][0]["guardrail"] is None


def test_a_dry_run_answers_as_usual_and_changes_nothing(service):
    assert apply(service, query="?dry_run=true").json["action"] == "created"
    assert service.send("GET", "/admin/experiments/test").status_code == 404
    created = apply(service).json["after"]
    assert apply(service, query="?dry_run=true", aggregate="sum").json["after"] == created | {
        "aggregate": "sum"
    }
    assert service.choose()["reason"] == "policy"
    assert apply(service, query="?dry_run=true", aggregate="sum").status_code == 409
    assert apply(service, query="?dryrun=true", traffic=0).status_code == 422
    assert service.ok("GET", "/admin/experiments/test") == created
