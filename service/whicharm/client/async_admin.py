"""The calls of `Admin`, awaited. Those that give an iterator there give an async one here."""

from asyncio import to_thread
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import Any

from .admin import Admin
from .transport import Json

_ROWS_AT_ONCE = 200


class AsyncAdmin:
    def __init__(self, admin: Admin) -> None:
        self._admin = admin

    async def create(self, definition: Mapping[str, Any]) -> Json:
        return await to_thread(self._admin.create, definition)

    async def apply(self, definition: Mapping[str, Any], *, dry_run: bool = False) -> Json:
        return await to_thread(self._admin.apply, definition, dry_run=dry_run)

    def experiments(self, *, state: str | None = None, q: str | None = None) -> AsyncIterator[Json]:
        return _each(self._admin.experiments(state=state, q=q))

    async def experiment(self, name: str) -> Json:
        return await to_thread(self._admin.experiment, name)

    async def update(self, name: str, patch: Mapping[str, Any]) -> Json:
        return await to_thread(self._admin.update, name, patch)

    async def delete(self, name: str) -> None:
        await to_thread(self._admin.delete, name)

    async def decision_of(self, name: str, user_id: str | int) -> Json:
        return await to_thread(self._admin.decision_of, name, user_id)

    async def erase(self, user_id: str | int) -> None:
        await to_thread(self._admin.erase, user_id)

    async def report(self, name: str) -> Json:
        return await to_thread(self._admin.report, name)

    async def regret(self, name: str) -> Json:
        return await to_thread(self._admin.regret, name)

    def retired(self, name: str) -> AsyncIterator[Json]:
        return _each(self._admin.retired(name))

    async def changes(self, name: str) -> list[Json]:
        return await to_thread(self._admin.changes, name)

    def log(self, experiment: str | None = None) -> AsyncIterator[Json]:
        return _each(self._admin.log(experiment))

    async def create_key(
        self,
        name: str,
        role: str,
        *,
        experiments: Sequence[str] | None = None,
        expires_at: datetime | str | None = None,
    ) -> Json:
        return await to_thread(
            self._admin.create_key, name, role, experiments=experiments, expires_at=expires_at
        )

    async def keys(self) -> list[Json]:
        return await to_thread(self._admin.keys)

    async def revoke_key(self, name: str) -> None:
        await to_thread(self._admin.revoke_key, name)

    def history(self, name: str) -> AsyncIterator[Json]:
        return _each(self._admin.history(name))

    async def summary(self) -> Json:
        return await to_thread(self._admin.summary)


async def _each(rows: Iterator[Json]) -> AsyncIterator[Json]:
    while some := await to_thread(lambda: list(islice(rows, _ROWS_AT_ONCE))):
        for row in some:
            yield row
