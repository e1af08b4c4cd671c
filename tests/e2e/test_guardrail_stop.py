"""A harmful variant against a real service with every default, the 7-day window included."""

import time
from datetime import datetime, timedelta
from random import Random

from tests.support.receivers import SECRET, Hook
from tests.support.servers import serve, wait_for

ERRORS = {"old": 0.01, "new": 0.6}
VISITORS, PAUSE_SECONDS = 10, 0.2
REPORT = "/admin/experiments/checkout/report"


def test_a_variant_full_of_errors_is_stopped_within_a_minute_and_announced(tmp_path):
    luck = Random(0)
    with Hook() as hook:
        env = {"WHICHARM_WEBHOOK_URLS": hook.url, "WHICHARM_WEBHOOK_SECRET": SECRET}
        with serve(tmp_path, 1, env) as server:

            def visit():
                requests = [{"experiment": "checkout"}] * VISITORS
                decisions = server.post("/choose/batch", {"requests": requests})["results"]
                rewards = [
                    {"decision_id": each["decision_id"], "metric": metric}
                    for each in decisions
                    for metric, chance in (("reward", 0.1), ("error", ERRORS[each["variant"]]))
                    if luck.random() < chance
                ]
                if rewards:
                    server.post("/reward/batch", {"requests": rewards})
                time.sleep(PAUSE_SECONDS)
                return {each["variant"] for each in decisions}

            guardrail = {"name": "error", "direction": "lower", "guardrail": True}
            definition = {"name": "checkout", "variants": list(ERRORS), "metrics": [guardrail]}
            server.post("/admin/experiments", definition)
            started = datetime.fromisoformat(server.get(REPORT)["as_of"])
            (stop,) = wait_for(lambda: visit() and hook.messages("guardrail_tripped"), 180)
            took = datetime.fromisoformat(stop["timestamp"]) - started
            report = server.get(REPORT)
            print(f"Stopped after {took.total_seconds()} seconds and {report['trials']} trials")
            assert took < timedelta(minutes=1)
            assert stop["data"] == {
                "experiment": "checkout",
                "metric": "error",
                "variant": "new",
                "disabled": True,
            }
            assert report["metrics"][0]["harmed"] == ["new"]
            assert [each["allocation"] for each in report["variants"]] == [1, 0]
            wait_for(lambda: visit() | visit() | visit() == {"old"})
