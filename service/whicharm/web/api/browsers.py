"""Support for calls from browsers: CORS, and finding the visitor's address behind proxies."""

import socket
from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network, ip_network

from whicharm.web.messages import Head, Headers

PREFLIGHT: Headers = (
    ("Access-Control-Allow-Methods", "POST"),
    ("Access-Control-Allow-Headers", "Authorization, Content-Type, X-API-Key, If-None-Match"),
    ("Access-Control-Max-Age", "7200"),
)

Network = IPv4Network | IPv6Network

_LOOPBACK_AND_PRIVATE = (
    *("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "169.254.0.0/16"),
    *("100.64.0.0/10", "::1/128", "fc00::/7", "fe80::/10"),
)
# Only Google's load balancers call from these. They append the visitor's address, and then their own.
_GOOGLE_FRONT_ENDS = ("35.191.0.0/16", "130.211.0.0/22")
# Every address is handled as IPv6, with IPv4 mapped into it.
_IPV4 = bytes(10) + b"\xff\xff"


def cors_headers(origins: frozenset[str], head: Head) -> Headers:
    if (origin := head.header(b"origin")) not in origins:
        return ()
    return (
        ("Access-Control-Allow-Origin", origin),
        # sendBeacon always sends credentials, and fails silently without this. These routes read no cookie.
        ("Access-Control-Allow-Credentials", "true"),
        ("Access-Control-Expose-Headers", "Retry-After, ETag, Date"),
        ("Vary", "Origin"),
    )


def is_foreign(head: Head) -> bool:
    """Returns whether the request is cross-origin: its Origin names neither Host nor X-Forwarded-Host."""
    if not (origin := head.header(b"origin")) or head.header(b"sec-fetch-site") == "same-origin":
        return False
    own_hosts = {head.header(b"host"), head.header(b"x-forwarded-host")} - {""}
    return origin.partition("://")[2] not in own_hosts


class Proxies:
    def __init__(self, trusted: Iterable[Network]) -> None:
        self._google = _ranges(map(ip_network, _GOOGLE_FRONT_ENDS))
        self._trusted = [*_ranges(map(ip_network, _LOOPBACK_AND_PRIVATE)), *self._google, *_ranges(trusted)]

    def visitor(self, peer: str, forwarded_for: str) -> bytes:
        """Returns the visitor's IP address as bytes, for rate limits. An IPv6 address is cut to its /64.

        It is the first address that is no trusted proxy, trying `peer` and then X-Forwarded-For backwards.
        """
        address, earlier = _packed(peer), forwarded_for
        while earlier and _is_among(address, self._trusted):
            if "," in earlier and _is_among(address, self._google):
                earlier = earlier.rpartition(",")[0]
            earlier, _, text = earlier.rpartition(",")
            if not (previous := _packed(text)):
                break
            address = previous
        return address if address.startswith(_IPV4) else address[:8]


def _ranges(networks: Iterable[Network]) -> list[tuple[bytes, bytes]]:
    """Returns each network's first and last address as bytes, which compare faster than `ipaddress`'s."""
    return [(_packed(str(each.network_address)), _packed(str(each.broadcast_address))) for each in networks]


def _is_among(address: bytes, ranges: list[tuple[bytes, bytes]]) -> bool:
    for first, last in ranges:  # noqa: SIM110 (faster than `any`)
        if first <= address <= last:
            return True
    return False


def _packed(text: str) -> bytes:
    """Returns an address as 16 bytes, ignoring any port that a proxy added, or b"" if it is invalid."""
    text = text.strip()
    try:
        if text.count(":") < 2:
            return _IPV4 + socket.inet_pton(socket.AF_INET, text.partition(":")[0])
        return socket.inet_pton(socket.AF_INET6, text.lstrip("[").partition("]")[0].partition("%")[0])
    except (OSError, ValueError):
        return b""
