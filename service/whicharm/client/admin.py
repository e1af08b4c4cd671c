"""The calls under /admin. They return the service's JSON as plain dicts and lists."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any
from urllib.parse import quote, urlencode

import msgspec

from .problems import unknown_experiment
from .transport import Json, Transport

_PAGE = 200


class Admin:
    def __init__(self, transport: Transport, timeout_seconds: float) -> None:
        self._transport = transport
        self._timeout_seconds = timeout_seconds

    def create(self, definition: Mapping[str, Any]) -> Json:
        """Creates an experiment and returns its definition. Repeating the same call changes nothing."""
        return self._call("POST", "/admin/experiments", dict(definition))

    def apply(self, definition: Mapping[str, Any], *, dry_run: bool = False) -> Json:
        """Creates an experiment, or updates the fields that `definition` names, but never the state.

        An unlisted variant is disabled. Returns `action`, `before` and `after`.
        """
        return self._call("POST", "/admin/apply" + "?dry_run=true" * dry_run, dict(definition))

    def experiments(self, *, state: str | None = None, q: str | None = None) -> Iterator[Json]:
        """Yields the experiments in `state` with `q` in their name, description or a tag, page by page."""
        return self._pages("/admin/experiments", "experiments", limit=_PAGE, state=state, q=q)

    def experiment(self, name: str) -> Json:
        return self._call("GET", _path(name))

    def update(self, name: str, patch: Mapping[str, Any]) -> Json:
        return self._call("PATCH", _path(name), dict(patch))

    def delete(self, name: str) -> None:
        self._call("DELETE", _path(name))

    def decision_of(self, name: str, user_id: str | int) -> Json:
        """Returns the decision that a user already has, without enrolling them."""
        return self._call("GET", f"{_path(name)}/users/{_escape(str(user_id))}")

    def erase(self, user_id: str | int) -> None:
        self._call("POST", "/admin/erasures", {"user_id": user_id})

    def report(self, name: str) -> Json:
        return self._call("GET", f"{_path(name)}/report")

    def regret(self, name: str) -> Json:
        return self._call("GET", f"{_path(name)}/regret")

    def retired(self, name: str) -> Iterator[Json]:
        """Yields the retired variants with their counts, the latest first, fetching pages as needed."""
        return self._pages(f"{_path(name)}/retired", "variants")

    def changes(self, name: str) -> list[Json]:
        """Returns all of an experiment's changes, the first one first."""
        return list(self._pages(f"{_path(name)}/changes", "changes"))

    def log(self, experiment: str | None = None) -> Iterator[Json]:
        """Yields the changes to all experiments and keys, or those under one name, the latest first."""
        return self._pages("/admin/changes", "changes", experiment=experiment)

    def create_key(
        self,
        name: str,
        role: str,
        *,
        experiments: Sequence[str] | None = None,
        expires_at: datetime | str | None = None,
    ) -> Json:
        """Makes a named key, for the experiments that match the patterns. Only this reply has its `key`."""
        body = {"name": name, "role": role, "experiments": experiments, "expires_at": expires_at}
        return self._call("POST", "/admin/keys", body)

    def keys(self) -> list[Json]:
        return list(self._call("GET", "/admin/keys")["keys"])

    def revoke_key(self, name: str) -> None:
        self._call("DELETE", f"/admin/keys/{_escape(name)}")

    def history(self, name: str) -> Iterator[Json]:
        """Yields a row for each trial, streamed from the service."""
        for line in self._transport.lines(f"{_path(name)}/history?format=jsonl", self._timeout_seconds):
            yield msgspec.json.decode(line)

    def summary(self) -> Json:
        return self._call("GET", "/admin/summary")

    def _pages(self, path: str, listed: str, **query: str | int | None) -> Iterator[Json]:
        """Yields the items under `listed` in each page, fetching the next page when it is needed."""
        while True:
            given = {name: value for name, value in query.items() if value is not None}
            page = self._call("GET", f"{path}?{urlencode(given, errors='surrogatepass')}".removesuffix("?"))
            yield from page[listed]
            if page["next"] is None:
                return
            query["cursor"] = page["next"]

    def _call(self, method: str, path: str, body: Json | None = None) -> Json:
        return self._transport.call(method, path, body, Json, self._timeout_seconds)


def _path(name: str) -> str:
    # A server decodes %2F before it routes, so such a name would reach another call. No experiment has one.
    if not name or "/" in name:
        raise unknown_experiment(name)
    return f"/admin/experiments/{_escape(name)}"


def _escape(text: str) -> str:
    """Percent-encodes a path segment, dots included, since `..` would step up in the path."""
    return quote(text, safe="", errors="surrogatepass").replace(".", "%2E")
