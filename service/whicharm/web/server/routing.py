"""Decides, on its head alone, whether a request's body may be read and who will answer it."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from flask import Flask

from whicharm.problems import Problem
from whicharm.web.api import admin
from whicharm.web.api.handler import Call, route_of
from whicharm.web.dashboard import sessions
from whicharm.web.messages import MAX_ADMIN_BODY_BYTES, MAX_BODY_BYTES, Head, Reply, refusal, too_large
from whicharm.web.server.coalescing import Backpressure, Coalescer
from whicharm.web.server.wsgi import StreamedReply, WsgiThreads
from whicharm.web.services import Services

# Room for the sign-in form.
KEYLESS_BODY_BYTES = 4 * 1024
# These go on while SQL is locked, so they get threads that no call waiting for it can hold.
_PROBES = ("/healthz", "/readyz")


class Admission(NamedTuple):
    head: Head
    call: Call | None  # None if it is for Flask
    limit_bytes: int
    role: str | None


class Router:
    def __init__(self, services: Services, app: Flask) -> None:
        self._services = services
        self._app = app
        self._handler = services.handler
        self._coalescer = Coalescer(services.handler, services.confirmer, Backpressure(services.shards))
        self._probes, self._flask = (WsgiThreads(app, lambda: self._coalescer.answered_at) for _ in range(2))
        self._tasks: set[asyncio.Task[None]] = set()

    def admit(self, head: Head, declared_bytes: int | None) -> Admission | Reply:
        call = self._handler.admit(head)
        if isinstance(call, Reply):
            return self._counted(head, call)
        try:
            admission = (
                Admission(head, call, MAX_BODY_BYTES, call.role)
                if call
                else self._for_flask(head, declared_bytes)
            )
        except Problem as problem:
            return self.refuse(head, problem)
        if (declared_bytes or 0) > admission.limit_bytes:
            return self.refuse(head, too_large(admission.limit_bytes))
        return admission

    def refuse(self, head: Head | None, problem: Problem) -> Reply:
        return self._counted(head, self._handler.refuse(head, problem) if head else refusal(problem))

    def dispatch(
        self, admission: Admission, body: bytes, send: Callable[[Reply | StreamedReply], None]
    ) -> None:
        if (call := admission.call) is None:
            self._tasks.add(task := asyncio.create_task(self._ask_flask(admission.head, body, send)))
            task.add_done_callback(self._tasks.discard)
            return
        started = time.perf_counter()

        def deliver(reply: Reply) -> None:
            self._services.metrics.count_request(call.route.rule, reply.status, time.perf_counter() - started)
            send(reply)

        self._coalescer.submit(call, body, deliver)

    def _for_flask(self, head: Head, declared_bytes: int | None) -> Admission:
        """Flask checks keys itself. This only makes sure that no long body is read without one."""
        keys, authorization = self._services.keys, head.header(b"authorization")
        role = keys.role(authorization)
        if declared_bytes is not None and declared_bytes <= KEYLESS_BODY_BYTES:
            return Admission(head, None, KEYLESS_BODY_BYTES, role)
        if head.path.startswith("/admin/"):
            role = admin.authorise(keys, head.method, authorization).role
        elif signed_in := sessions.role(self._app, keys, head.header(b"cookie")):
            return Admission(head, None, MAX_BODY_BYTES, signed_in)
        return Admission(head, None, MAX_ADMIN_BODY_BYTES if role == "admin" else KEYLESS_BODY_BYTES, role)

    async def _ask_flask(
        self, head: Head, body: bytes, send: Callable[[Reply | StreamedReply], None]
    ) -> None:
        self._services.metrics.count_flask_request()
        try:
            send(await (self._probes if head.path in _PROBES else self._flask).ask(head, body))
        except Problem as problem:
            send(self.refuse(head, problem))

    def _counted(self, head: Head | None, reply: Reply) -> Reply:
        route = head and route_of(head.path)
        self._services.metrics.count_request(route.rule if route else "unknown", reply.status, 0)
        return reply
