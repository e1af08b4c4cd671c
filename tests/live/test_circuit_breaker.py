import threading

import pytest
from redis import TimeoutError

from whicharm.live import store
from whicharm.live.store import CircuitBreaker, Unavailable


def test_two_timeouts_at_once_open_the_breaker_once(monkeypatch, caplog):
    monkeypatch.setattr(store, "_SLOW_SECONDS", -1)
    monkeypatch.setattr(store, "_why", lambda error: "timed out")
    breaker, answers = CircuitBreaker(), threading.Event()

    def time_out(meanwhile=lambda: None):
        def send():
            meanwhile()
            raise TimeoutError

        with pytest.raises(Unavailable):
            breaker.call(send, lambda: "server", answers.wait)

    time_out(meanwhile=time_out)
    answers.set()
    assert caplog.text.count("Redis does not answer") == 1
