"""A running service, as a command sees it over HTTP."""

import ipaddress
from typing import Any

import msgspec
import urllib3

from whicharm.problems import Problem, invalid

_TIMEOUT = urllib3.Timeout(connect=5, read=60)


def parse_url(text: str) -> urllib3.util.Url:
    try:
        url = urllib3.util.parse_url(text if "://" in text else f"http://{text}")
    except urllib3.exceptions.LocationParseError:
        url = urllib3.util.Url()
    if url.scheme not in ("http", "https") or not url.host or url.auth or url.query or url.fragment:
        raise invalid("--url", "takes the service's address, such as http://127.0.0.1:8000.")
    return url


def is_loopback(url: urllib3.util.Url) -> bool:
    try:
        return ipaddress.ip_address((url.host or "").strip("[]")).is_loopback
    except ValueError:
        return url.host == "localhost"


class Remote:
    def __init__(self, url: urllib3.util.Url, key: str) -> None:
        self._url = url.url.rstrip("/")
        # A retry could count a batch twice, and a redirect could carry the key elsewhere.
        self._pool = urllib3.PoolManager(
            retries=False, timeout=_TIMEOUT, headers={"Authorization": f"Bearer {key}"}
        )

    def call(self, method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        try:
            reply = self._pool.request(method, self._url + path, json=body, redirect=False)
        except urllib3.exceptions.NewConnectionError:
            raise _unreachable(
                f"Nothing answers at {self._url}. Start `whicharm serve`, or give --url."
            ) from None
        except urllib3.exceptions.HTTPError as error:
            raise _unreachable(f"The call to {self._url}{path} failed: {error}") from None
        try:
            answer = msgspec.json.decode(reply.data, type=dict[str, Any])
        except msgspec.DecodeError:
            answer = {}
        if reply.status < 300 and answer:
            return answer
        if "code" not in answer or "detail" not in answer:
            raise _unreachable(f"{self._url} answered {reply.status}, and not as Whicharm does. Check --url.")
        hint = " Set WHICHARM_KEY to an admin key of that service." if reply.status in (401, 403) else ""
        raise Problem(reply.status, answer["code"], f"The service refused: {answer['detail']}{hint}")

    def batch(self, path: str, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Every item's result; the first item that failed is raised."""
        results: list[dict[str, Any]] = self.call("POST", path, {"requests": requests})["results"]
        for result in results:
            if error := result.get("error"):
                raise Problem(error["status"], error["code"], f"The service refused: {error['detail']}")
        return results


def _unreachable(detail: str) -> Problem:
    return Problem(503, "unreachable", detail)
