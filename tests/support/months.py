"""Experiments with months of history, made through the injected clock, and a web server to look at them."""

import math
import threading
from contextlib import contextmanager
from random import Random

from werkzeug.serving import make_server

OPENING = "Free shipping on every order that you place before the end of the month, "
NAMES = [
    f"{OPENING}for members",
    f"{OPENING}for all",
    "今すぐ購入すると送料が無料になるキャンペーンを実施しています",
    "משלוח חינם 50% (new)",
]
WEEK_SECONDS = 7 * 86_400


def play_months(service, weeks=14):
    metrics = [
        {"name": "revenue", "reward_range": [0, 500]},
        {"name": "error", "direction": "lower", "guardrail": True},
    ]
    service.create("checkout", NAMES, goal="decide", segments=["phone", "מחשב (desktop)"], metrics=metrics)
    service.create("offer", ["gift", "ten-percent", "shipping"], features=["device", "basket", "hour"])
    service.create("answers", ["terse", "stepwise", "cited"], kind="duel", goal="decide")
    service.create("fresh-and-with-a-very-long-name-that-has-no-spaces-in-it-at-all")
    luck = Random(0)
    for step in range(2 * weeks):
        rewards, mood = [], 1 + 0.4 * math.sin(step / 3)
        for segment in ("phone", "מחשב (desktop)"):
            for each in service.choose_many(200, "checkout", segment=segment):
                place, own = NAMES.index(each["variant"]), {"decision_id": each["decision_id"]}
                if luck.random() < mood * (0.1, 0.16, 0.11, 0.09)[place]:
                    rewards += [own, own | {"metric": "revenue", "reward": luck.uniform(10, 150)}]
                rewards += [own | {"metric": "error"}] * (luck.random() < (0.05, 0.04, 0.05, 0.2)[place])
        contexts = [
            {
                "device": luck.choice(["phone", "desktop"]),
                "basket": luck.uniform(0, 99),
                "hour": luck.randrange(24),
            }
            for _ in range(200)
        ]
        offers = service.ok(
            "POST",
            "/choose/batch",
            {"requests": [{"experiment": "offer", "context": each} for each in contexts]},
        )
        for context, each in zip(contexts, offers["results"], strict=True):
            suited = (
                "shipping"
                if context["basket"] > 70
                else "gift"
                if context["device"] == "phone"
                else "ten-percent"
            )
            rewards += [{"decision_id": each["decision_id"]}] * (
                luck.random() < (0.4 if each["variant"] == suited else 0.1)
            )
        for each in service.choose_many(50, "answers"):
            if pair := each["rival"] and (each["variant"], each["rival"]):
                preferred = "cited" if "cited" in pair and luck.random() < 0.4 else luck.choice(pair)
                rewards.append({"decision_id": each["decision_id"], "preferred": preferred})
        service.clock.advance(60)
        service.ok("POST", "/reward/batch", {"requests": rewards})
        service.drain()
        service.clock.advance(WEEK_SECONDS / 2)
        service.drain()


@contextmanager
def shown(service):
    """Gives the URL of the service's pages."""
    server = make_server("127.0.0.1", 0, service.app, threaded=True)
    threading.Thread(target=server.serve_forever).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        server.server_close()
