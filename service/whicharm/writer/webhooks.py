"""Sends the outbox's messages. Each receiver has a thread, and no transaction is open during a request."""

import hashlib
import logging
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote

import urllib3
from standardwebhooks import Webhook

from whicharm.history import outbox
from whicharm.history.database import Database, DatabaseError
from whicharm.history.outbox import Message
from whicharm.model.clock import Clock, to_datetime

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
# If a node dies while it sends, the message is due again after this long.
_CLAIM_MS = 15_000
_FIRST_RETRY_MS, _LONGEST_RETRY_MS = 1000, 3_600_000
_LOOK_SECONDS = 0.5
_REGISTER_SECONDS = 600


@dataclass(frozen=True)
class Receiver:
    url: str = field(repr=False)
    secret: str = field(repr=False)

    @property
    def id(self) -> str:
        return hashlib.sha256(self.url.encode()).hexdigest()[:32]


class Sender:
    def __init__(self, database: Database, receivers: tuple[Receiver, ...], clock: Clock) -> None:
        self._database = database
        self._receivers = receivers
        self._clock = clock

    def register(self) -> None:
        """Has every node make messages for these receivers."""
        with self._database.writing() as connection:
            outbox.register(connection, [receiver.id for receiver in self._receivers], self._clock())

    def run(self, stop: threading.Event) -> None:
        for receiver in self._receivers:
            threading.Thread(target=self._serve, args=(receiver, stop), daemon=True).start()
        while not stop.wait(_REGISTER_SECONDS):
            with suppress(DatabaseError):  # an outage, which the writer logs
                self.register()

    def send_next(self, receiver: Receiver) -> bool:
        """Makes one attempt at the receiver's next message, and returns whether one was due."""
        with self._database.reading() as connection:
            if (message := outbox.next_due(connection, receiver.id, self._clock())) is None:
                return False
        with self._database.writing() as connection:
            if not outbox.claim(connection, message, self._clock() + _CLAIM_MS):
                return True
        failure, now_ms = self._post(receiver, message), self._clock()
        is_retried = failure is not None and now_ms - message.created_at_ms < outbox.KEPT_MS
        with self._database.writing() as connection:
            if is_retried:
                outbox.retry_at(
                    connection,
                    message,
                    now_ms + min(_FIRST_RETRY_MS * 2**message.attempts, _LONGEST_RETRY_MS),
                )
            else:
                outbox.remove(connection, message)
        if failure:
            # Only the host, since the rest of a URL can be a secret.
            host, fate = (
                urllib3.util.parse_url(receiver.url).host,
                "will be sent again" if is_retried else "is given up",
            )
            log.warning("The webhook %s to %s failed (%s), and %s", message.id, host, failure, fate)
        return True

    def _serve(self, receiver: Receiver, stop: threading.Event) -> None:
        while not stop.is_set():
            with suppress(DatabaseError):
                if self.send_next(receiver):
                    continue
            stop.wait(_LOOK_SECONDS)

    def _post(self, receiver: Receiver, message: Message) -> str | None:
        """Returns why the receiver did not accept the message, or None if it did."""
        seconds, url = self._clock() // 1000, urllib3.util.parse_url(receiver.url)
        headers = {
            "Content-Type": "application/json",
            "webhook-id": message.id,
            "webhook-timestamp": str(seconds),
            "webhook-signature": Webhook(receiver.secret).sign(
                message.id, to_datetime(seconds * 1000), message.body
            ),
            **urllib3.make_headers(
                user_agent="whicharm", basic_auth=url.auth and unquote(url.auth), basic_auth_encoding="utf-8"
            ),
        }
        try:
            # Without retries it follows no redirect, and the reply's body is never read.
            with urllib3.PoolManager(retries=False, timeout=urllib3.Timeout(_TIMEOUT_SECONDS)) as pool:
                reply = pool.request(
                    "POST", receiver.url, body=message.body.encode(), headers=headers, preload_content=False
                )
                reply.close()
        except urllib3.exceptions.HTTPError as error:
            return type(error).__name__
        return None if 200 <= reply.status < 300 else f"status {reply.status}"
