"""The client for asyncio. It joins calls into batches, which a plain Client sends from threads."""

import asyncio
from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar, cast

from .async_admin import AsyncAdmin
from .client import Client
from .gathering import Gatherer
from .messages import DEFAULT_ID, NOT_A_TRIAL, ChooseRequest, Decision, Outcome, RewardRequest
from .per_process import PerProcess
from .problems import Problem
from .requests import choose_body, expose_body, id_of, names_a_visitor
from .sending import each_result
from .transport import KEPT_CONNECTIONS, Json

P = ParamSpec("P")
T = TypeVar("T")
_Self = TypeVar("_Self", bound="AsyncClient")

# A thread's own timeout comes first. This ends the wait for a DNS lookup, a slow reply or a free thread.
_MARGIN_SECONDS = 0.1


class AsyncClient:
    """`Client`'s methods, awaited. Calls made together share one request, and none blocks the loop.

    A shared request is retried only if all its calls may be. The iterators of `admin` take `async for`.
    """

    def __init__(
        self,
        url: str,
        key: str,
        *,
        choose_seconds: float = 0.5,
        reward_seconds: float = 5.0,
        admin_seconds: float = 60.0,
        cache_size: int = 10_000,
        queue_size: int = 10_000,
    ) -> None:
        client = Client(
            url,
            key,
            choose_seconds=choose_seconds,
            reward_seconds=reward_seconds,
            admin_seconds=admin_seconds,
            cache_size=cache_size,
            queue_size=queue_size,
        )
        self._wrap(client, choose_seconds + _MARGIN_SECONDS, reward_seconds + _MARGIN_SECONDS)

    def _wrap(self, client: Client, page_seconds: float | None, reward_seconds: float | None) -> None:
        self._client = client
        self._page_seconds = page_seconds
        self._reward_seconds = reward_seconds
        # Two pools, so that rewards that are being retried cannot keep a page waiting for a thread.
        self._page_threads = PerProcess(partial(ThreadPoolExecutor, KEPT_CONNECTIONS, "whicharm-page"))
        self._reward_threads = PerProcess(partial(ThreadPoolExecutor, KEPT_CONNECTIONS, "whicharm-reward"))
        self._choices = Gatherer(self._send_choices)
        self._exposures = Gatherer(self._send_exposures)
        self._rewards = Gatherer(self._send_rewards)
        self.admin = AsyncAdmin(client.admin)
        self.reward_later = _awaitable(client.reward_later)

    async def choose(
        self,
        experiment: str,
        user_id: str | int | None = None,
        *,
        anonymous_id: str | int | None = None,
        defer: bool = False,
        default: str | None = None,
        default_payload: Any = None,
        force: str | None = None,
        segment: str | None = None,
        eligible: list[str] | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> Decision:
        """As `Client.choose`."""
        request = ChooseRequest(
            experiment=experiment,
            user_id=user_id,
            anonymous_id=anonymous_id,
            defer=defer,
            default=default,
            default_payload=default_payload,
            force=force,
            segment=segment,
            eligible=eligible,
            context=context,
        )
        body = choose_body(request)
        return self._client._decide(request, body, await self._choices.call(body))

    async def reward(
        self,
        decision: Decision | str | None = None,
        reward: float | None = None,
        *,
        experiment: str | None = None,
        user_id: str | int | None = None,
        anonymous_id: str | int | None = None,
        metric: str | None = None,
        event_id: str | int | None = None,
        occurred_at: datetime | None = None,
        preferred: str | None = None,
        tie: bool = False,
    ) -> Outcome:
        """As `Client.reward`, which waits for the outcome. In a page, use `reward_later`."""
        request = RewardRequest(
            decision_id=None if decision is None else id_of(decision),
            reward=reward,
            experiment=experiment,
            user_id=user_id,
            anonymous_id=anonymous_id,
            metric=metric,
            event_id=event_id,
            occurred_at=occurred_at,
            preferred=preferred,
            tie=tie or None,
        )
        result = await self._rewards.call(dict(request))
        if isinstance(result, Problem):
            raise result
        return result

    async def expose(self, decision: Decision | str) -> Outcome:
        """As `Client.expose`."""
        if id_of(decision) == DEFAULT_ID:
            return NOT_A_TRIAL
        return await self._exposures.call(decision)

    async def identify(self, user_id: str | int, anonymous_id: str | int) -> Outcome:
        """As `Client.identify`."""
        body = {"user_id": user_id, "anonymous_id": anonymous_id}
        (result,) = await self._for_a_page(lambda _: [self._client._post("/identify", body)], [body])
        return self._client._identified(result)

    async def choose_batch(self, requests: Iterable[ChooseRequest]) -> list[Decision | Problem]:
        """As `Client.choose_batch`."""
        return await _in(self._page_threads, partial(self._client.choose_batch, list(requests)))

    async def reward_batch(self, requests: Iterable[RewardRequest]) -> list[Outcome | Problem]:
        """As `Client.reward_batch`."""
        return await _in(self._reward_threads, partial(self._client.reward_batch, list(requests)))

    async def expose_batch(self, decisions: Iterable[Decision | str]) -> list[Outcome]:
        """As `Client.expose_batch`."""
        return await _in(self._page_threads, partial(self._client.expose_batch, list(decisions)))

    async def flush(self) -> bool:
        """As `Client.flush`."""
        return await _in(self._reward_threads, self._client.flush)

    async def close(self) -> None:
        """As `Client.close`."""
        await _in(self._reward_threads, self._client.close)
        for threads in (self._page_threads.pop(), self._reward_threads.pop()):
            if threads:
                threads.shutdown(wait=False)

    async def __aenter__(self: _Self) -> _Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _send_choices(self, bodies: list[Json]) -> list[Decision | Problem]:
        send = partial(self._client._ask_for_decisions, may_repeat=all(map(names_a_visitor, bodies)))
        return await self._for_a_page(send, bodies)

    async def _send_exposures(self, decisions: list[Decision | str]) -> list[Outcome]:
        results = await self._for_a_page(self._client._ask_to_expose, list(map(expose_body, decisions)))
        return self._client._exposed(decisions, results)

    async def _send_rewards(self, requests: list[Json]) -> list[Outcome | Problem]:
        def send(some: list[Json]) -> list[Outcome | Problem]:
            return self._client.reward_batch(cast(list[RewardRequest], some))

        results = await _within(
            self._reward_seconds, _in(self._reward_threads, lambda: each_result(send, requests))
        )
        return results or [self._client._transport.timed_out()] * len(requests)

    async def _for_a_page(
        self, send: Callable[[list[Json]], list[T | Problem]], bodies: list[Json]
    ) -> list[T | Problem]:
        breaker = self._client._for_outages.get().breaker
        if refusal := breaker.refusal():
            return [refusal] * len(bodies)
        if results := await _within(
            self._page_seconds, _in(self._page_threads, lambda: each_result(send, bodies))
        ):
            return results
        breaker.record(timeout := self._client._transport.timed_out())
        return [timeout] * len(bodies)


class _Done:
    def __await__(self) -> Generator[None, None, None]:
        yield from ()


def _awaitable(call: Callable[P, None]) -> Callable[P, Awaitable[None]]:
    """Wraps a call that waits for nothing, so that it acts at once, whether or not it is awaited."""

    @wraps(call)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> Awaitable[None]:
        call(*arguments, **options)
        return _Done()

    return wrapper


def _in(threads: PerProcess[ThreadPoolExecutor], call: Callable[[], T]) -> asyncio.Future[T]:
    loop = asyncio.get_running_loop()
    calls = [call]  # A pool that fails to start a thread still keeps the call, which must not be made twice.
    try:
        return loop.run_in_executor(threads.get(), lambda: calls.pop()())
    except RuntimeError:  # Pools take no work once the main thread has ended, so the loop itself must wait.
        future: asyncio.Future[T] = loop.create_future()
        future.set_result(calls.pop()())
        return future


async def _within(seconds: float | None, future: asyncio.Future[T]) -> T | None:
    """Returns None once the time is up. A call that has not started by then is never made."""
    await asyncio.wait([future], timeout=seconds)
    return None if future.cancel() else future.result()
