"""The router, coalescer and decision handler as an ASGI application, so that uvicorn can serve them.

It uses the stores of a running `whicharm serve`, and answers only the decision routes.
"""

import asyncio
import gc
import os

from whicharm.runtime import settings, wiring
from whicharm.web.messages import Head
from whicharm.web.prometheus import CounterTable


def create():
    given = settings.load(os.environ)
    installation = wiring.existing_installation(given)
    router = wiring.create_server(given, given.redis_url, installation, given.keys, CounterTable()).router
    gc.freeze()  # as our own workers do

    async def application(scope, receive, send):
        headers = dict(scope["headers"])
        head = Head(scope["method"], scope["path"], scope["query_string"], headers, scope["client"][0])
        admission = router.admit(head, int(headers[b"content-length"]))
        message = await receive()
        body = message.get("body", b"")
        while message.get("more_body"):
            message = await receive()
            body += message.get("body", b"")
        answered = asyncio.get_running_loop().create_future()
        router.dispatch(admission, body, answered.set_result)
        reply = await answered
        lines = [(name.encode(), value.encode()) for name, value in reply.headers]
        lines.append((b"content-length", b"%d" % len(reply.body)))
        await send({"type": "http.response.start", "status": reply.status, "headers": lines})
        await send({"type": "http.response.body", "body": reply.body})

    return application
