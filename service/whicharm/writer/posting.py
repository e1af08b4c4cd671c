"""Sends one POST to a webhook receiver, with a limit on the total time and on the reply's size.

It uses asyncio because a blocking client times each read separately, and never times out a DNS look-up.
"""

import asyncio
import re
from base64 import b64encode
from contextlib import closing, suppress
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

import urllib3

TIMEOUT_SECONDS = 10
MAX_HEAD_BYTES = 64 * 1024
# How long one of a host's addresses may stay silent before the next is tried too.
_NEXT_ADDRESS_SECONDS = 0.25
_STATUS_LINE = re.compile(rb"HTTP/1\.\d +([1-9]\d\d)\b")


class ReceiverReply(NamedTuple):
    status: int
    retry_after_seconds: float


class BadAnswer(OSError):
    """The receiver's reply is not HTTP, or its head is too long."""


def post(url: str, headers: dict[str, str], body: bytes) -> ReceiverReply:
    """Sends the POST and returns the status and Retry-After, or raises OSError. Follows no redirect."""
    exchange = _exchange(urllib3.util.parse_url(url), headers, body)
    # Not asyncio.run, which would wait for a look-up that hangs.
    with closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(asyncio.wait_for(exchange, TIMEOUT_SECONDS))


async def _exchange(url: urllib3.util.Url, headers: dict[str, str], body: bytes) -> ReceiverReply:
    assert url.host
    is_secure = url.scheme == "https"
    host, port = url.host.strip("[]"), url.port or (443 if is_secure else 80)
    reader, writer = await asyncio.open_connection(
        host,
        port,
        ssl=is_secure,
        server_hostname=host.rstrip(".") if is_secure else None,
        limit=MAX_HEAD_BYTES,
        happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS,
    )
    try:
        writer.write(_head(url, headers, len(body)) + body)
        return await _read_answer(reader)
    finally:
        writer.transport.abort()


def _head(url: urllib3.util.Url, headers: dict[str, str], length: int) -> bytes:
    fields = {"Host": url.netloc, "Content-Length": length, "Connection": "close", **headers}
    if url.auth:
        fields["Authorization"] = f"Basic {b64encode(unquote_to_bytes(url.auth)).decode()}"
    lines = (f"{name}: {value}\r\n" for name, value in fields.items())
    return f"POST {url.request_uri} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()


async def _read_answer(reader: asyncio.StreamReader) -> ReceiverReply:
    left_bytes = MAX_HEAD_BYTES

    async def read_line() -> bytes:
        nonlocal left_bytes
        with suppress(ValueError):  # one line is over the limit
            line = await reader.readline()
            if (left_bytes := left_bytes - len(line)) >= 0:
                return line.rstrip(b"\r\n")
        raise BadAnswer

    status, retry_after = 100, b""
    while status < 200:  # an interim reply is followed by another
        if not (match := _STATUS_LINE.match(await read_line())):
            raise BadAnswer
        status = int(match[1])
        while line := await read_line():
            name, _, value = line.partition(b":")
            if name.lower() == b"retry-after":
                retry_after = value
    with suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return ReceiverReply(status, urllib3.Retry().parse_retry_after(retry_after.decode()))
    return ReceiverReply(status, 0)
