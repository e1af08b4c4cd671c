"""An experiment of every kind, and for every answer, played over three weeks of the injected clock."""

from random import Random

DAY = 86_400
EVEN = {"policy": "uniform"}
ERRORS = {"name": "payment_error", "direction": "lower", "guardrail": {"tolerance": 0.1}}
ORDERS = {"reward_range": [0, 300]}
OPENING = "Free shipping on every order that you place before the end of the month, "
LONG_NAMES = [
    f"{OPENING}for members",
    f"{OPENING}for all",
    "今すぐ購入すると送料が無料になるキャンペーンを実施しています",
    "משלוח חינם 50% (new)",
]


def labelled(**labels):
    return [{"name": name, "label": label} for name, label in labels.items()]


def chances(metric=None, amounts=None, **by_variant):
    """Returns a visitor who converts at the variant's rate, for an amount in `amounts` if that is given."""

    def visitor(decision, _context, luck):
        if luck.random() < by_variant[decision["variant"]]:
            yield {"metric": metric, "reward": round(luck.uniform(*amounts), 2) if amounts else 1}

    return visitor


def fussy(decision, context, luck):
    suited = "shipping" if context["basket"] > 70 else "gift" if context["device"] == "phone" else "discount"
    if luck.random() < (0.4 if decision["variant"] == suited else 0.1):
        yield {}


def judge(decision, _context, luck):
    if decision["rival"] and luck.random() < 0.6:
        pair = decision["variant"], decision["rival"]
        yield {"preferred": "cited" if "cited" in pair and luck.random() < 0.4 else luck.choice(pair)}


def waits(decision, _context, luck):
    yield {"reward": round(luck.gammavariate(9, {"server": 130, "edge": 105}[decision["variant"]]))}


HEADLINES = {f"headline-{number}": 0.05 + 0.002 * (7 * number % 30) for number in range(30)} | {
    "headline-23": 0.3
}
SHOP = [
    chances(**dict(zip(LONG_NAMES, (0.1, 0.18, 0.11, 0.09), strict=True))),
    chances("revenue", (10, 150), **dict(zip(LONG_NAMES, (0.1, 0.16, 0.11, 0.09), strict=True))),
    chances("payment_error", **dict(zip(LONG_NAMES, (0.05, 0.04, 0.05, 0.3), strict=True))),
]
# By name: its fields, its visitors a week, and what they do.
KINDS = {
    "checkout": (
        EVEN
        | {
            "variants": labelled(a="Three steps", b="One page"),
            "metric": "purchase",
            "description": "Fewer steps should lose fewer buyers.",
        },
        2000,
        [chances(a=0.1, b=0.149)],
    ),
    "pop-up": (
        EVEN | {"variants": ["none", "pop-up"], "metric": "signup"},
        1500,
        [chances(none=0.2, **{"pop-up": 0.13})],
    ),
    "button-colour": (
        EVEN | {"variants": ["blue", "green"], "tolerated_loss": 0.02},
        2000,
        [chances(blue=0.3, green=0.3)],
    ),
    "onboarding": (
        EVEN | {"variants": ["tour", "checklist"], "metric": "activation"},
        100,
        [chances(tour=0.2, checklist=0.24)],
    ),
    "pricing": (
        EVEN
        | ORDERS
        | {
            "variants": labelled(low="Single items", high="Bundles"),
            "metric": "revenue",
            "attributes": ["device", "basket"],
        },
        1500,
        [chances(None, (20, 120), low=0.15, high=0.22)],
    ),
    "landing": (
        {"variants": ["video", "text"], "metric": "bounce", "direction": "lower", "goal": "decide"},
        1000,
        [chances(video=0.5, text=0.38)],
    ),
    "express-pay": (
        EVEN
        | {
            "variants": [{"name": "current", "weight": 70}, {"name": "express", "weight": 30}],
            "metric": "purchase",
            "metrics": [ERRORS],
        },
        1500,
        [chances(current=0.1, express=0.25), chances("payment_error", current=0.03, express=0.15)],
    ),
    "newsletter": (
        EVEN | {"variants": ["short", "long"], "metric": "click", "window_seconds": 5},
        400,
        [chances(short=0.2, long=0.25)],
    ),
    "offer": (
        {
            "variants": ["discount", "gift", "shipping"],
            "features": ["device", "basket", "hour"],
            "metric": "order",
        },
        1500,
        [fussy],
    ),
    "answers": ({"variants": ["terse", "stepwise", "cited"], "kind": "duel"}, 1000, [judge]),
    "load-time": (
        EVEN
        | {
            "variants": ["server", "edge"],
            "metric": "load_ms",
            "aggregate": "mean",
            "direction": "lower",
            "reward_range": [0, 10_000],
        },
        300,
        [waits],
    ),
    "headlines": ({"variants": list(HEADLINES), "metric": "click"}, 1500, [chances(**HEADLINES)]),
    "shop": (
        {
            "variants": LONG_NAMES,
            "goal": "decide",
            "segments": ["phone", "מחשב (desktop)"],
            "metrics": [ORDERS | {"name": "revenue"}, ERRORS],
        },
        1500,
        SHOP,
    ),
    "fresh-and-with-a-very-long-name-that-has-no-spaces-in-it-at-all": ({"variants": ["a", "b"]}, 0, []),
}


def play_gallery(service, names=KINDS):
    """Each reward comes a minute after its decision, and the last of them half a day before the end."""
    lucks = {name: Random(name) for name in names}
    for name in names:
        service.create(name, **KINDS[name][0])
    for step in range(6):
        rewards = [each for name in names for each in _visit(service, name, lucks[name])]
        service.clock.advance(60)
        for start in range(0, len(rewards), 1000):
            service.ok("POST", "/reward/batch", {"requests": rewards[start : start + 1000]})
        service.clock.advance(600)
        service.drain()
        service.clock.advance((0.5 if step == 5 else 3.5) * DAY)
        service.drain()


def _visit(service, name, luck):
    """Yields the rewards of half a week's visitors."""
    fields, visitors, behaviours = KINDS[name]
    requests = [{"experiment": name} for _ in range(visitors // 2)]
    for request in requests:
        request["context"] = {
            "device": luck.choice(["phone", "desktop"]),
            "basket": luck.uniform(0, 99),
            "hour": luck.randrange(24),
        }
        request["segment"] = luck.choice(fields.get("segments", [None]))
    decisions = service.ok("POST", "/choose/batch", {"requests": requests})["results"] if requests else []
    for request, decision in zip(requests, decisions, strict=True):
        for behaviour in behaviours:
            for reward in behaviour(decision, request["context"], luck):
                yield reward | {"decision_id": decision["decision_id"]}
