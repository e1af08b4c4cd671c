"""Sends the outbox's messages. Each receiver has a thread, and no transaction is open during a request."""

import hashlib
import logging
import threading
from contextlib import suppress
from dataclasses import dataclass, field

import urllib3
from standardwebhooks import Webhook

from whicharm.history import outbox
from whicharm.history.database import Database, DatabaseError
from whicharm.history.outbox import Message
from whicharm.live import threads
from whicharm.model.clock import Clock, to_datetime
from whicharm.writer import posting

log = logging.getLogger(__name__)

# If a node dies while it sends, the message is due again after this long.
_CLAIM_MS = 1000 * (posting.TIMEOUT_SECONDS + 5)
_FIRST_RETRY_MS = 1000
# A message is given up only after this many attempts, so that a clock which jumps ahead cannot expire it.
_LEAST_ATTEMPTS = 80
_LOOK_SECONDS = 0.5
_REGISTER_SECONDS = 600


@dataclass(frozen=True)
class Receiver:
    url: str = field(repr=False)
    secret: str = field(repr=False)

    @property
    def id(self) -> str:
        return hashlib.sha256(self.url.encode()).hexdigest()[:32]

    @property
    def host(self) -> str | None:
        """The URL's host, which is the only part that may be logged: the rest can hold a secret."""
        return urllib3.util.parse_url(self.url).host


class Sender:
    def __init__(self, database: Database, receivers: tuple[Receiver, ...], clock: Clock) -> None:
        self._database = database
        self._receivers = receivers
        self._clock = clock
        self._registered_at_ms = 0
        self._gone: set[Receiver] = set()  # those that answered 410
        self._rests_ms: dict[Receiver, range] = {}  # when not to send, as each asked with Retry-After

    def register(self) -> None:
        """Records this node's receivers in SQL, so all nodes queue for them. Drops long-unseen receivers."""
        wanted = [receiver.id for receiver in self._receivers if receiver not in self._gone]
        now_ms = self._clock()
        with self._database.writing() as connection:
            outbox.register(connection, wanted, now_ms)
            # Use the earlier of this call's time and the last call's, in case the clock jumped ahead.
            outbox.forget_unseen(connection, min(now_ms, self._registered_at_ms) - outbox.KEPT_MS)
        self._registered_at_ms = now_ms

    def start(self, stop: threading.Event) -> None:
        threads.start("registers webhook receivers", self._keep_registered, stop)
        for receiver in self._receivers:
            threads.start("sends webhooks", self._serve, receiver, stop)

    def send_next(self, receiver: Receiver) -> bool:
        """Tries once to send the receiver's next message. Returns False if none may be sent now."""
        if receiver in self._gone or self._clock() in self._rests_ms.get(receiver, ()):
            return False
        with self._database.reading() as connection:
            if (message := outbox.next_due(connection, receiver.id, self._clock())) is None:
                return False
        with self._database.writing() as connection:
            if not outbox.claim(connection, message, self._clock(), _CLAIM_MS):
                return True
        try:
            status, retry_after_seconds = self._post(receiver, message)
        except Exception as error:
            if not isinstance(error, OSError):
                log.exception("The webhook %s could not be sent", message.id)
            self._retry(receiver, message, type(error).__name__)
            return True
        if status < 300:
            with self._database.writing() as connection:
                outbox.remove(connection, message)
        elif status == 410:
            self._disable(receiver)
        else:
            self._retry(receiver, message, f"status {status}", retry_after_seconds)
        return True

    def _keep_registered(self, stop: threading.Event) -> None:
        while not stop.wait(_REGISTER_SECONDS):
            with suppress(DatabaseError):  # an outage, which the writer logs
                self.register()

    def _serve(self, receiver: Receiver, stop: threading.Event) -> None:
        while not stop.is_set():
            with suppress(DatabaseError):
                if self.send_next(receiver):
                    continue
            stop.wait(_LOOK_SECONDS)

    def _post(self, receiver: Receiver, message: Message) -> posting.ReceiverReply:
        seconds = self._clock() // 1000
        signature = Webhook(receiver.secret).sign(message.id, to_datetime(seconds * 1000), message.body)
        headers = {
            "Content-Type": "application/json",
            "User-Agent": "whicharm",
            "webhook-id": message.id,
            "webhook-timestamp": str(seconds),
            "webhook-signature": signature,
        }
        return posting.post(receiver.url, headers, message.body.encode())

    def _retry(self, receiver: Receiver, message: Message, failure: str, rest_seconds: float = 0) -> None:
        """Schedules a retry with exponential backoff, or gives up. `rest_seconds` is the Retry-After."""
        now_ms, rest_ms = self._clock(), round(min(1000 * rest_seconds, outbox.LONGEST_WAIT_MS))
        self._rests_ms[receiver] = range(now_ms, now_ms + rest_ms)
        wait_ms = max(rest_ms, min(_FIRST_RETRY_MS * 2**message.attempts, outbox.LONGEST_WAIT_MS))
        is_retried = now_ms - message.created_at_ms < outbox.KEPT_MS or message.attempts < _LEAST_ATTEMPTS
        with self._database.writing() as connection:
            if is_retried:
                outbox.retry_at(connection, message, now_ms + wait_ms)
            else:
                outbox.remove(connection, message)
        fate = "will be sent again" if is_retried else "is given up"
        log.warning("The webhook %s to %s failed (%s), and %s", message.id, receiver.host, failure, fate)

    def _disable(self, receiver: Receiver) -> None:
        with self._database.writing() as connection:
            outbox.forget(connection, receiver.id)
        self._gone.add(receiver)
        log.error(
            "The webhook receiver at %s answered 410 Gone, and gets no more until this node restarts."
            " Take its URL out of WHICHARM_WEBHOOK_URLS.",
            receiver.host,
        )
