"""Clients for users' tests: the real ones, connected to an in-memory stand-in for the service."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

import msgspec

from .admin import Admin
from .async_client import AsyncClient
from .breaker import Breaker
from .cache import Cache
from .client import Client, ForOutages
from .per_process import PerProcess
from .problems import NoAnswer, Problem, invalid, unknown_experiment
from .queue import Kind, Queue
from .transport import Json, Transport, encode

T = TypeVar("T")

_STATUSES = {"reward": "counted", "expose": "counted", "identify": "linked"}
_ADMIN_ACTIONS = {"erasures": "admin.erase", "apply": "admin.apply"}
_ADMIN_CHANGES = {"POST": "admin.create", "PATCH": "admin.update", "DELETE": "admin.delete"}
_KEY_CHANGES = {"POST": "admin.create_key", "DELETE": "admin.revoke_key"}
_SHARED = ("variants", "payloads", "rivals", "down", "calls", "sent")
# Too short for a retry, so that a test of an outage does not wait.
_NO_TIME_SECONDS = 0.001


class Call(NamedTuple):
    name: str  # the method's name; each item of a batch is recorded as a call of its own
    fields: dict[str, Any]  # as the service would get them


class FakeClient(Client):
    """A Client that needs no service. It serves the variants that it is given, and records calls.

    `variants` maps an experiment to its variant, and `payloads` maps (experiment, variant) to a payload.
    `rivals` maps a duel to its second variant. A test may change all three attributes.
    `force` and `eligible` are obeyed. While `down` is true, the service seems unreachable, with no waiting
    and no cache, but `reward_later` and `flush` still succeed. `admin.create` and `admin.update` return what
    they were given.
    """

    def __init__(
        self,
        variants: Mapping[str, str] | None = None,
        *,
        payloads: Mapping[tuple[str, str], Any] | None = None,
        rivals: Mapping[str, str] | None = None,
        down: bool = False,
    ) -> None:
        self.variants = dict(variants or {})
        self.payloads = dict(payloads or {})
        self.rivals = dict(rivals or {})
        self.down = down
        self.calls: list[Call] = []
        self._transport = _FakeService(self)
        self._choose_seconds = self._reward_seconds = _NO_TIME_SECONDS
        self._for_outages = PerProcess(self._without_memory)
        self.admin = Admin(self._transport, _NO_TIME_SECONDS)

    def sent(self, name: str) -> list[dict[str, Any]]:
        """Returns the fields of each recorded call to the method `name`, such as "reward", in order.

        `reward_later` is recorded as "reward", and an admin call under a name such as "admin.create".
        """
        return [call.fields for call in self.calls if call.name == name]

    def _without_memory(self) -> ForOutages:
        """No call depends on an earlier one, so that a test may switch `down` at will."""
        return ForOutages(_NeverOpen(), Cache(0), _Recorder(self))


class FakeAsyncClient(AsyncClient):
    """An AsyncClient that needs no service. It has the arguments and attributes of FakeClient."""

    def __init__(
        self,
        variants: Mapping[str, str] | None = None,
        *,
        payloads: Mapping[tuple[str, str], Any] | None = None,
        rivals: Mapping[str, str] | None = None,
        down: bool = False,
    ) -> None:
        self._fake = fake = FakeClient(variants, payloads=payloads, rivals=rivals, down=down)
        self._wrap(fake, None, None)

    def __getattr__(self, name: str) -> Any:
        if name not in _SHARED:
            raise AttributeError(name)
        return getattr(self._fake, name)

    def __setattr__(self, name: str, value: object) -> None:
        object.__setattr__(self._fake if name in _SHARED else self, name, value)


class _NeverOpen(Breaker):
    def __init__(self) -> None:
        super().__init__(lambda: None, 0)

    def record(self, problem: Problem | None) -> None:
        pass


class _Recorder(Queue):
    """Records a queued reward at once. An exposure is queued only after it has failed, and been recorded."""

    def __init__(self, fake: FakeClient) -> None:
        super().__init__(fake._transport, 0, 0)
        self._fake = fake

    def add(self, kind: Kind, body: bytes) -> None:
        if kind == "reward":
            self._fake.calls.append(Call(kind, msgspec.json.decode(body)))


class _FakeService(Transport):
    def __init__(self, fake: FakeClient) -> None:
        super().__init__("fake.invalid", "no-key")
        self._fake = fake
        self._numbers = count(1)

    def call(self, method: str, path: str, body: object, kind: type[T], timeout_seconds: float) -> T:
        fields = msgspec.json.decode(encode(body or {}))
        _, name, *rest = path.split("/")
        if name == "admin":
            return msgspec.convert(self._admin(method, rest, fields), kind)
        self._record([Call(name, each) for each in (fields["requests"] if rest else [fields])])
        if rest:
            return msgspec.convert({"results": [self._item(name, each) for each in fields["requests"]]}, kind)
        return msgspec.convert(self._answer(name, fields), kind)

    def lines(self, path: str, timeout_seconds: float) -> Iterator[bytes]:
        raise _nothing_to_read()

    def _record(self, calls: list[Call]) -> None:
        self._fake.calls.extend(calls)
        if self._fake.down:
            raise NoAnswer(503, "unreachable", "This FakeClient is `down`.")

    def _item(self, name: str, fields: Json) -> Json:
        try:
            return self._answer(name, fields)
        except Problem as problem:
            return {"error": vars(problem)}

    def _answer(self, name: str, fields: Json) -> Json:
        return self._decision(fields) if name == "choose" else {"status": _STATUSES[name]}

    def _decision(self, fields: Json) -> Json:
        experiment = fields.get("experiment", "")
        if experiment not in self._fake.variants:
            raise unknown_experiment(experiment)
        variant = self._fake.variants[experiment]
        if not (eligible := fields.get("eligible", [variant])):
            raise invalid("eligible", "must name a variant.")
        variant = fields.get("force", variant if variant in eligible else eligible[0])
        reason = "forced" if "force" in fields else "deferred" if fields.get("defer") else "policy"
        rival = self._fake.rivals.get(experiment)
        if reason == "forced" or rival == variant or rival not in fields.get("eligible", [rival]):
            rival = None
        return {
            "decision_id": f"fake-{next(self._numbers)}",
            "experiment": experiment,
            "variant": variant,
            "payload": self._fake.payloads.get((experiment, variant)),
            "probability": None if reason == "forced" else 1.0,
            "reason": reason,
            "counted": reason == "policy",
            "rival": rival,
            "rival_payload": self._fake.payloads.get((experiment, rival or "")),
        }

    def _admin(self, method: str, path: list[str], fields: Json) -> Json:
        if method == "GET":
            raise _nothing_to_read()
        if len(path) > 1:
            fields = {"name": unquote(path[1])} | fields
        changes = _KEY_CHANGES if path[0] == "keys" else _ADMIN_CHANGES
        self._record([Call(_ADMIN_ACTIONS.get(path[0].partition("?")[0], changes[method]), fields)])
        if (method, path[0]) == ("POST", "keys"):
            return fields | {"key": f"fake-key-{next(self._numbers)}"}
        return dict(fields)


def _nothing_to_read() -> Problem:
    return Problem(404, "not_recorded", "A FakeClient keeps no definitions or results. Read its `calls`.")
