"""Seeded days of traffic for an experiment of each kind, to be pruned."""

from random import Random

DAY = 86_400
_FURTHER = [
    {"name": "spend", "aggregate": "sum", "reward_range": [0, 500], "window_seconds": 2 * DAY},
    {"name": "load", "aggregate": "mean", "reward_range": [0, 9], "direction": "lower"},
    {"name": "error", "direction": "lower", "guardrail": True, "window_seconds": 600},
]
KINDS = {
    "clicks": {"segments": ["phone", "desk"], "metrics": _FURTHER, "goal": "decide"},
    "amounts": {"reward_range": [0, 100], "attributes": ["device", "basket"]},
    "features": {"features": ["device", "basket"]},
    "duel": {"kind": "duel"},
    "slot": {},
}


class Visitors:
    def __init__(self, service, *kinds, seed=0):
        """Each experiment is named for its kind."""
        self.service, self.kinds, self.luck, self.users = service, kinds, Random(seed), 0

    def create(self, **fields):
        for kind in self.kinds:
            self.service.create(kind, ["a", "b", "c"], **KINDS[kind] | {"window_seconds": DAY} | fields)
        return self

    def play(self, days, count=100, user_share=0.3, days_apart=1):
        """Each day's rewards come a minute after its decisions. Returns the requests and their answers."""
        played = []
        for _ in range(days):
            requests = [self._request(kind, user_share) for kind in self.kinds for _ in range(count)]
            pairs = list(zip(requests, self._send("choose", requests), strict=True))
            self.service.clock.advance(60)
            self._send(
                "expose", [{"decision_id": it["decision_id"]} for sent, it in pairs[::2] if sent["defer"]]
            )
            self._send("reward", [reward for pair in pairs for reward in self._rewards(*pair)])
            self.service.drain()
            self.wait(days_apart * DAY - 60)
            played += pairs
        return played

    def wait(self, seconds):
        self.service.clock.advance(seconds)
        self.service.drain()

    def _send(self, route, requests):
        batches = (requests[start : start + 1000] for start in range(0, len(requests), 1000))
        replies = (self.service.ok("POST", f"/{route}/batch", {"requests": each}) for each in batches)
        return [result for reply in replies for result in reply["results"]]

    def _request(self, kind, user_share):
        luck, self.users = self.luck, self.users + 1
        device, user_id = luck.choice(["phone", "desk"]), luck.random() < user_share and f"user{self.users}"
        return {
            "experiment": kind,
            "user_id": user_id or None,
            "segment": device if kind == "clicks" else None,
            "context": {"device": device, "basket": luck.randrange(100)},
            "defer": luck.random() < 0.2 and bool(user_id or kind != "features"),
        }

    def _rewards(self, request, decision):
        luck, kind, own = self.luck, request["experiment"], {"decision_id": decision["decision_id"]}
        suits = (decision["variant"] == "b") + (request["context"]["device"] == "phone")
        if luck.random() > 0.1 + 0.15 * suits:
            return
        if kind == "duel":
            yield own | {"preferred": luck.choice([decision["variant"], decision["rival"] or "a"])}
        else:
            yield own | {"reward": luck.uniform(10, 80) if kind == "amounts" else 1}
        if kind == "clicks":
            for event_id in range(luck.randrange(3)):
                yield own | {"metric": "spend", "event_id": event_id, "reward": luck.uniform(5, 90)}
                yield own | {"metric": "load", "event_id": event_id, "reward": luck.uniform(1, 5)}
            yield own | {"metric": "error", "reward": int(luck.random() < 0.02)}
