"""Checks and compares variants' payloads, kept as JSON text since 16 MiB of it can take 400 MB parsed."""

import re
from collections.abc import Sized
from typing import Any

import msgspec
from msgspec import Raw

from whicharm.model import validation
from whicharm.problems import Problem, invalid

MAX_PAYLOAD_BYTES = 16 * 1024
# The limit on a definition without its payloads. The most variants with the longest names fit in it.
MAX_OTHER_BYTES = 4 * 1024 * 1024
NULL = Raw(b"null")

# A payload is nested three deep: in the body, its list of variants, and a variant.
_DEPTH = 3
_FIELDS = msgspec.json.Decoder(dict[str, Raw])
# An item may be any JSON, so that a wrong one is refused later under its own index.
_VARIANTS = msgspec.json.Decoder(list[dict[str, Raw] | list[Raw] | str | int | float | bool | None])


def parse_definition(body: bytes) -> Any:
    """Parses the JSON of a definition or patch. Variants' payloads are validated, but stay as JSON text."""
    try:
        fields = _FIELDS.decode(body)
        variants = _VARIANTS.decode(fields["variants"])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, KeyError):
        return _parse_rest(body)  # It has no payloads, or is malformed and this raises the error.
    objects = {place: variant for place, variant in enumerate(variants) if isinstance(variant, dict)}
    texts = {place: variant.pop("payload") for place, variant in objects.items() if "payload" in variant}
    parsed = _parse_rest(msgspec.json.encode(fields | {"variants": variants}))
    for place, text in texts.items():
        parsed["variants"][place]["payload"] = checked(text, f"variants[{place}].payload")
    return parsed


def checked(text: bytes | Raw, field: str) -> Raw:
    """Returns a payload as compact JSON, or raises a Problem if it is invalid, too large or too deep."""
    # The limit applies to the compact form, so only a far larger text can be refused unparsed.
    if len(text) > 64 * MAX_PAYLOAD_BYTES:
        raise _too_large(text, field)
    value = validation.parse(bytes(text), validation.MAX_DEPTH - _DEPTH)
    compact = msgspec.json.encode(value)
    if len(compact) > MAX_PAYLOAD_BYTES:
        raise _too_large(compact, field)
    if rb"\u0000" in compact.replace(b"\\\\", b""):
        raise invalid(field, "must not hold NUL characters.")
    if b"null" in compact and msgspec.json.decode(compact) != value:  # an infinity is encoded as null
        raise invalid(field, "holds a number too large for a float.")
    return Raw(compact)


def same(one: Raw, other: Raw) -> bool:
    """Returns whether two payloads are equal as JSON: key order is ignored, and `true` is not 1."""
    return one == other or _sorted(one) == _sorted(other)


def _sorted(payload: Raw) -> bytes:
    return msgspec.json.encode(msgspec.json.decode(payload), order="sorted")


def _parse_rest(text: bytes) -> Any:
    if len(text) > MAX_OTHER_BYTES:
        detail = "The body must be a JSON object with at most 4 MiB outside its variants' payloads."
        raise Problem(413, "body_too_large", detail)
    return validation.parse(text)


def _too_large(text: Sized, field: str) -> Problem:
    return invalid(field, f"is {len(text):,} bytes as JSON; the limit is {MAX_PAYLOAD_BYTES:,}.")


def is_integer(payload: Raw) -> bool:
    return re.fullmatch(rb"-?\d+", bytes(payload)) is not None


def is_fraction(payload: Raw) -> bool:
    """Returns whether a JSON parser reads the payload as a float."""
    return re.match(rb"-?\d+[.eE]", bytes(payload)) is not None
