"""Which pages may call from a browser, and the headers that let them read the answers."""

from whicharm.web.messages import Head, Headers

PREFLIGHT: Headers = (
    ("Access-Control-Allow-Methods", "POST"),
    ("Access-Control-Allow-Headers", "Authorization, Content-Type, X-API-Key"),
    ("Access-Control-Max-Age", "7200"),
)


def headers(origins: frozenset[str], head: Head) -> Headers:
    if (origin := head.header(b"origin")) not in origins:
        return ()
    return (
        ("Access-Control-Allow-Origin", origin),
        # A beacon always asks to send cookies, and is dropped unseen if it may not. These routes read none.
        ("Access-Control-Allow-Credentials", "true"),
        ("Access-Control-Expose-Headers", "Retry-After"),
        ("Vary", "Origin"),
    )


def is_foreign(head: Head) -> bool:
    """Whether the call comes from a page that the service did not serve. A proxy may have rewritten Host."""
    if not (origin := head.header(b"origin")) or head.header(b"sec-fetch-site") == "same-origin":
        return False
    own = {head.header(b"host"), head.header(b"x-forwarded-host")} - {""}
    return origin.partition("://")[2] not in own
