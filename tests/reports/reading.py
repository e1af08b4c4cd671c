"""Visitors with any rewards, and a reader of reports that checks each one for contradictions."""

import json
import re

import numpy as np
import pytest

HOUR, DAY = 3600, 86_400
OPENINGS = {
    "ship": "(Ship|Keep) “",
    "safe_to_ship": "It is safe to (ship|keep) “",
    "wait": "Wait: |Resume it to get an answer: |Do not ship “",
    "fix_setup": "Fix the set-up",
    "keep_running": "Keep it running: |Resume it: |Raise `traffic`",
    "none": "Done: |Look again: |Keep “|Enable another variant: ",
}


def clicks(**rates):
    return lambda variant, rng: 1 if rng.random() < rates[variant] else None


def visit(service, count, main, seed=0, name="test", metrics=None, **fields):
    """`main`, and each of `metrics`, takes a variant and a generator and returns a reward or None."""
    rng = np.random.default_rng(seed)
    for start in range(0, count, 1000):
        decisions = service.choose_many(min(1000, count - start), name, **fields)
        for metric, outcome in ({None: main} | (metrics or {})).items():
            drawn = ((each["decision_id"], outcome(each["variant"], rng)) for each in decisions)
            send(service, [(decision, reward) for decision, reward in drawn if reward is not None], metric)
        service.clock.advance(0.01)


def send(service, rewards, metric=None):
    requests = [
        {"decision_id": decision, "reward": reward, "event_id": "1", "metric": metric}
        for decision, reward in rewards
    ]
    results = service.ok("POST", "/reward/batch", {"requests": requests})["results"]
    assert {each.get("status") for each in results} <= {"counted", "late"}, results[0]


def listen(service):
    """Has webhooks written, and returns a function that lists those of one type."""
    service.sql(f"INSERT INTO receivers VALUES ('receiver', {service.clock()})")

    def sent(kind):
        bodies = (
            json.loads(body) for (body,) in service.sql("SELECT body FROM outbox ORDER BY created_at_ms")
        )
        return [each for each in bodies if each["type"] == f"experiment.{kind}"]

    return sent


def read(service, after=0, name="test"):
    """Returns the report so many seconds later, once it is found to agree with itself."""
    service.clock.advance(after)
    report, definition = service.report(name), service.ok("GET", f"/admin/experiments/{name}")
    enabled = [each["name"] for each in report["variants"] if each["enabled"]]
    control = definition["control"] if definition["control"] in enabled else enabled[0]
    _check_words(report, control)
    if definition["kind"] != "duel":
        _check_figures(report["variants"], report["verdict"]["comparisons"], control)
        for part in report["metrics"] + report["segments"]:
            _check_figures(part["variants"], part.get("comparisons", []), control)
    return report


def said(report):
    recommendation = report["recommendation"]
    return recommendation["action"], recommendation["variant"], recommendation["message"]


def failing(report):
    return {check["check"]: check["message"] for check in report["health"] if not check["ok"]}


def _check_figures(variants, comparisons, control):
    by_name = {each["name"]: each for each in variants}
    for each in variants:
        if each["lift"] is not None:
            assert each["lift"] == pytest.approx(each["rate"] / by_name[control]["rate"] - 1, abs=1e-9)
        if each["lift_interval"]:
            assert each["lift_interval"][0] <= each["lift"] <= each["lift_interval"][1]
    for pair in comparisons:
        one, other = by_name[pair["variant"]], by_name[pair["versus"]]
        if pair["versus"] == control:
            assert (pair["lift"], pair["lift_interval"]) == (one["lift"], one["lift_interval"])
        if pair["difference"] is not None:
            assert pair["difference"] == pytest.approx(one["rate"] - other["rate"], abs=1e-9)
        if pair["interval"]:
            assert pair["interval"][0] <= pair["difference"] <= pair["interval"][1]
        if pair["beats"]:
            assert all(
                low * high > 0 for low, high in filter(None, [pair["interval"], pair["lift_interval"]])
            )


def _check_words(report, control):
    (action, variant, message), verdict = said(report), report["verdict"]
    assert verdict["message"] == message and re.match(OPENINGS[action], message)
    assert message.endswith(".") and not re.search(
        r"\b(nan|inf|None)\b|(by|least) -|  |\.\.|,,|e[-+]\d", message
    )
    is_live = action != "none"
    assert (action == "fix_setup") == (is_live and any(each["is_serious"] for each in report["health"]))
    assert variant == (verdict["leader"] if action in ("ship", "safe_to_ship") else None)
    if variant:
        assert re.search(f"{'[Kk]eep' if variant == control else '[Ss]hip'} “{variant}”", message)
        assert (action == "ship") == (verdict["winner"] == variant)
    if "proven better than" in message and "not yet proven" not in message:
        assert verdict["winner"]
    if re.search("not (yet )?proven|did not prove|no variant is proven", message):
        assert not verdict["winner"]
    assert (" away." in message) == (action == "wait" and report["recommendation"]["days_left"] is not None)
    if least := re.search(r"(?:than|of|beats) “(\w+)”(, which is worse)? by at least ([\d.,]+)%", message):
        other, is_of_other, amount = least.groups()
        if not message[: least.start()].endswith("was worse "):  # which is of a guardrail
            name = other if is_of_other else verdict["leader"]
            ends = next(each["lift_interval"] for each in report["variants"] if each["name"] == name)
            assert 0.9 < float(amount.replace(",", "")) / 100 / min(map(abs, ends)) < 1 + 1e-6
