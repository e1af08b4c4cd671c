"""Decides from a request's head whether to read its body, and routes it to Flask or the decision handler."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from flask import Flask

from whicharm.problems import Problem
from whicharm.web.api import admin
from whicharm.web.api.handler import AdmittedCall, route_of
from whicharm.web.dashboard import sessions
from whicharm.web.messages import (
    MAX_ADMIN_BODY_BYTES,
    MAX_BODY_BYTES,
    MAX_FORM_BYTES,
    Head,
    Reply,
    refusal,
    too_large,
)
from whicharm.web.server.coalescing import Backpressure, Coalescer
from whicharm.web.server.wsgi import StreamedReply, WsgiThreads
from whicharm.web.services import Services

# Room for the sign-in form.
KEYLESS_BODY_BYTES = 4 * 1024
# Probes get their own threads, so that they answer even when all others wait for a locked database.
_PROBES = ("/healthz", "/readyz")

Send = Callable[[Reply | StreamedReply], None]


class Admission(NamedTuple):
    head: Head
    call: AdmittedCall | None  # None if Flask answers the request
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
            if call:
                admission = Admission(head, call, MAX_BODY_BYTES, call.caller.role)
            else:
                admission = self._for_flask(head, declared_bytes)
        except Problem as problem:
            return self.refuse(head, problem)
        if (declared_bytes or 0) > admission.limit_bytes:
            return self.refuse(head, too_large(admission.limit_bytes))
        return admission

    def refuse(self, head: Head | None, problem: Problem) -> Reply:
        return self._counted(head, self._handler.refuse(head, problem) if head else refusal(problem))

    def dispatch(self, admission: Admission, body: bytes, send: Send) -> None:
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
        """Sets a Flask request's body limit by role. Raises if a large /admin call's key is refused."""
        callers, authorization = self._services.callers, head.header(b"authorization")
        role = callers.role(authorization)
        if declared_bytes is not None and declared_bytes <= KEYLESS_BODY_BYTES:
            return Admission(head, None, KEYLESS_BODY_BYTES, role)
        if head.path.startswith("/admin/"):
            role = admin.authorise(callers, head.method, authorization).role
        elif session_role := sessions.role(self._app, callers, head.header(b"cookie")):
            limit_bytes = MAX_FORM_BYTES if session_role == "admin" else MAX_BODY_BYTES
            return Admission(head, None, limit_bytes, session_role)
        return Admission(head, None, MAX_ADMIN_BODY_BYTES if role == "admin" else KEYLESS_BODY_BYTES, role)

    async def _ask_flask(self, head: Head, body: bytes, send: Send) -> None:
        self._services.metrics.count_flask_request()
        try:
            send(await (self._probes if head.path in _PROBES else self._flask).ask(head, body))
        except Problem as problem:
            send(self.refuse(head, problem))

    def _counted(self, head: Head | None, reply: Reply) -> Reply:
        route = head and route_of(head.path)
        self._services.metrics.count_request(route.rule if route else "unknown", reply.status, 0)
        return reply
