"""The ASGI application: it reads each body on the event loop, and passes it to the lane or else to Flask."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from flask import Flask

from whicharm.problems import Problem, overloaded
from whicharm.sync.pacing import Pacer
from whicharm.web import bridge, cors, inputs
from whicharm.web.bridge import Bridge, Receive, Send
from whicharm.web.lane import Lane, Reply, refusal

_BODY_SECONDS = 30
# These go on while SQL is locked, so they get threads that no call waiting for it can hold.
_URGENT = ("/choose", "/reward", "/ofrep/", "/healthz", "/readyz")


class Application:
    def __init__(self, lane: Lane, app: Flask) -> None:
        self.lane = lane
        self._urgent, self._other = (Bridge(app, lambda: lane.answered_at) for _ in range(2))
        self._pacer = Pacer(lane.services.shards)
        self.in_flight = 0

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        self.in_flight += 1
        try:
            if reply := await self._serve(scope, receive, send):
                headers = bridge.encoded([*reply.headers, ("Content-Length", str(len(reply.body)))])
                await send({"type": "http.response.start", "status": reply.status, "headers": headers})
                await send({"type": "http.response.body", "body": reply.body})
        finally:
            self.in_flight -= 1

    async def _serve(self, scope: Any, receive: Receive, send: Send) -> Reply | None:
        """Gives None if Flask has answered."""
        started, headers = time.perf_counter(), dict(scope["headers"])
        message = await receive()
        body = message.get("body", b"")
        if message.get("more_body"):
            # Nobody but an admin gets to have more buffered.
            is_admin = self.lane.role(headers) == "admin"
            body = await _rest_of_body(
                body, receive, inputs.MAX_ADMIN_BODY_BYTES if is_admin else inputs.MAX_BODY_BYTES
            )
        if body is None or message["type"] != "http.request":
            return self._refuse(scope, Problem(408, "request_timeout", "The body did not arrive in time."))
        route = self.lane.route(scope["method"], scope["path"], headers)
        if route and (requests := route.requests(body)) is not None:
            await self._pacer.admit(len(requests))
            return self.lane.reply(route, await route.coalescer.answer(requests), started)
        flask = self._urgent if scope["path"].startswith(_URGENT) else self._other
        if flask.waiting >= bridge.MAX_WAITING:
            return self._refuse(scope, overloaded())
        await flask.serve(scope, body, receive, send)
        return None

    def _refuse(self, scope: Any, problem: Problem) -> Reply:
        origin = dict(scope["headers"]).get(b"origin", b"").decode("latin-1")
        reply, shared = refusal(problem), cors.headers(self.lane.services.cors_origins, scope["path"], origin)
        return reply._replace(headers=(*reply.headers, *shared.items()))


async def _rest_of_body(start: bytes, receive: Receive, limit_bytes: int) -> bytes | None:
    """Stops once it is over the limit, which Flask then refuses. None if the caller stalls or leaves."""
    body = bytearray(start)
    with suppress(TimeoutError):
        async with asyncio.timeout(_BODY_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if not message.get("more_body") or len(body) > limit_bytes:
                    return bytes(body)
    return None
