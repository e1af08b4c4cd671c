"""A stand-in for a service in trouble, which gives the replies that a test scripts."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

DROP = "drop the connection"


class Answer(NamedTuple):
    status: int
    body: Any
    headers: tuple = ()
    after_seconds: float = 0


class Seen(NamedTuple):
    path: str
    body: Any
    port: int
    at_seconds: float


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        seen, script = self.server.seen, self.server.script
        seen.append(Seen(self.path, body, self.client_address[1], time.monotonic()))
        answer = script[min(len(seen), len(script)) - 1]
        if answer == DROP:
            self.close_connection = True
            return
        time.sleep(answer.after_seconds)
        data = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
        with suppress(ConnectionError):
            self.send_response(answer.status)
            for header in (*answer.headers, ("Content-Length", len(data))):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def scripted(*script):
    """Gives its URL and the requests seen. The last answer repeats."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.script, server.seen = script, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.seen
        finally:
            server.shutdown()
