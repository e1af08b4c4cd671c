"""Turns a connection's bytes into requests, with httptools."""

import re
from collections import deque
from urllib.parse import unquote

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, parse_url
from msgspec import Struct

from whicharm.problems import Problem
from whicharm.web.messages import Head

MAX_HEAD_BYTES = 64 * 1024
# Each header takes about a hundred bytes of memory, however short it is.
MAX_HEADERS = 100
# A user id in a path takes up to 12 bytes a character, 3,072 in all.
MAX_TARGET_BYTES = 8190
# The characters of a host and port. Two Host headers are joined with ", ", which never matches.
_HOST = re.compile(rb"[\w.~%!$&'()*+,;=:\[\]-]*")


class HttpRequest(Struct):
    """One request, filled in as its bytes arrive."""

    target: bytes = b""
    headers: dict[bytes, bytes] = {}
    head: Head | None = None  # set once all headers have arrived
    version: str = "1.1"
    is_last: bool = False  # the connection closes after the reply
    body: bytearray = bytearray()
    is_complete: bool = False
    problem: Problem | None = None  # a parse error, which also ends the connection

    @property
    def declared_bytes(self) -> int | None:
        """Returns the Content-Length, or None for a chunked body."""
        return None if b"transfer-encoding" in self.headers else int(self.headers.get(b"content-length", 0))


class RequestReader:
    """Parses the bytes fed to it into `requests`. The `on_…` methods are httptools' callbacks."""

    def __init__(self, peer: str) -> None:
        self.requests: deque[HttpRequest] = deque()  # begun, and not yet taken by the connection
        self._peer = peer
        self._parser = HttpRequestParser(self)
        self._current = HttpRequest()
        self._framing_bytes = 0  # fed since the last piece of a body, or the end of a head

    def feed(self, data: bytes) -> None:
        self._framing_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except HttpParserError:
            self.fail(_malformed())
        if self._framing_bytes > MAX_HEAD_BYTES:
            self.fail(_too_many_headers())

    def fail(self, problem: Problem) -> None:
        if not self.requests or self.requests[-1].is_complete:
            self.on_message_begin()
        self._current.problem = self._current.problem or problem

    def on_message_begin(self) -> None:
        self._current = HttpRequest()
        self.requests.append(self._current)

    def on_url(self, part: bytes) -> None:
        self._current.target += part
        if len(self._current.target) > MAX_TARGET_BYTES:
            detail = f"The path and query are over {MAX_TARGET_BYTES:,} bytes."
            self.fail(Problem(414, "uri_too_long", detail))

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self._current.headers) >= MAX_HEADERS:
            self.fail(_too_many_headers())
        elif self._current.head is None:  # otherwise it is a trailer, which is ignored
            name, value, headers = name.lower(), value.rstrip(), self._current.headers
            if name in headers:
                value = headers[name] + (b"; " if name == b"cookie" else b", ") + value
            headers[name] = value

    def on_headers_complete(self) -> None:
        request, parser, self._framing_bytes = self._current, self._parser, 0
        url = parse_url(request.target)
        path = unquote((url.path or b"/").decode(errors="replace"))
        request.head = Head(parser.get_method().decode(), path, url.query or b"", request.headers, self._peer)
        request.version, request.is_last = parser.get_http_version(), not parser.should_keep_alive()
        host = request.headers.get(b"host")
        is_valid = request.version != "1.1" if host is None else _HOST.fullmatch(host)
        if not is_valid:
            self.fail(Problem(400, "bad_request", "Send exactly one Host header, with a host and any port."))

    def on_body(self, part: bytes) -> None:
        self._current.body += part
        self._framing_bytes = 0

    def on_message_complete(self) -> None:
        self._current.is_complete = True
        self._current = HttpRequest()  # so that an idle connection keeps no head

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parses a request again without its Upgrade header, which had made httptools skip the body."""
        request = self.requests.pop()
        if request.head is None or request.headers.pop(b"upgrade", None) is None:
            self.fail(_malformed())
            return
        start = b"%b %b HTTP/%b" % (request.head.method.encode(), request.target, request.version.encode())
        self._parser = HttpRequestParser(self)
        self.feed(b"\r\n".join([start, *map(b": ".join, request.headers.items()), b"", rest]))


def _too_many_headers() -> Problem:
    return Problem(431, "headers_too_large", f"The headers are over 64 KiB, or more than {MAX_HEADERS}.")


def _malformed() -> Problem:
    return Problem(400, "bad_request", "This is not a well-formed HTTP/1.1 request.")
