"""Turns a request body into a typed value, or into a Problem that names the field."""

import re
from typing import Annotated, Any, TypeVar

import msgspec

from whicharm.problems import Problem, invalid

T = TypeVar("T")

MAX_DEPTH = 32
MAX_USER_ID = 256

# `$` alone would let a final newline through.
NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$(?!\n)"
NAME_PATTERN = r"^[A-Za-z0-9*][A-Za-z0-9._*-]{0,127}$(?!\n)"
LABEL = r"^[^\x00-\x1f\x7f-\x9f]*$(?!\n)"
TEXT = r"^[^\x00]*$"
CURSOR = r"^[0-9]{0,18}$(?!\n)"

Label = Annotated[str, msgspec.Meta(min_length=1, max_length=300, pattern=LABEL)]
UserId = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_USER_ID, pattern=TEXT)]

_FLOAT_FOR_INT = re.compile(r"Expected `[^`]*\bint\b[^`]*`, got `float` - at `\$\.([\w.\[\]]+)`")

# 1e999 parses as infinity, so that its field's check refuses it without failing the rest of a batch.
_DECODER = msgspec.json.Decoder(float_hook=float)

PATTERN_IN_WORDS = {
    NAME: "1 to 128 letters, digits, dots, underscores or hyphens, starting with a letter or digit",
    NAME_PATTERN: "an experiment's name, in which * may stand for any text, as in growth-*",
    LABEL: "text without control characters",
    TEXT: "text without NUL characters",
    CURSOR: "the `next` of an earlier page",
}


def means(description: str) -> msgspec.Meta:
    """Returns the annotation that gives a field its description in the OpenAPI document."""
    return msgspec.Meta(description=description)


def parse(body: bytes, max_depth: int = MAX_DEPTH) -> Any:
    try:
        value = _DECODER.decode(body)
    except msgspec.ValidationError as error:
        raise _explain(error) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        detail = f"The body is not valid JSON in UTF-8 (NaN and lone surrogates are not): {error}."
        raise Problem(400, "invalid_json", detail) from None
    except RecursionError:
        raise _too_deep() from None
    _check_depth(value, max_depth)
    return value


def convert(value: Any, kind: type[T], *, from_text: bool = False) -> T:
    try:
        return msgspec.convert(value, kind, strict=not from_text)
    except msgspec.ValidationError as error:
        match = _FLOAT_FOR_INT.fullmatch(str(error))
        if not match:
            raise _explain(error) from None
    return convert(_with_integer(value, re.findall(r"\w+", match[1]), match[1]), kind, from_text=from_text)


def _with_integer(value: Any, keys: list[str], field: str) -> Any:
    """Returns a copy of `value` with the whole float at the path `keys`, such as 3600.0, made an int."""
    if keys and isinstance(value, list):
        place = int(keys[0])
        return [*value[:place], _with_integer(value[place], keys[1:], field), *value[place + 1 :]]
    if keys:
        return value | {keys[0]: _with_integer(value[keys[0]], keys[1:], field)}
    # From 2**53 up, two users' ids could have been rounded to one.
    if not value.is_integer() or abs(value) >= 2**53:
        raise invalid(field, "cannot be a fraction, or a float too large to be exact.")
    return int(value)


def _check_depth(value: Any, max_depth: int) -> None:
    level = [value]
    for _ in range(max_depth + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [item for node in containers for item in (node.values() if isinstance(node, dict) else node)]
    raise _too_deep()


def _too_deep() -> Problem:
    return Problem(422, "too_deep", f"The body nests more than {MAX_DEPTH} levels deep. Flatten it.")


def _explain(error: msgspec.ValidationError) -> Problem:
    message, at, path = str(error).replace(" - at `key` in `$", " for a key - at `$").rpartition(" - at `$")
    if not at:
        message, path = path, ""
    field = path.removesuffix("`").removeprefix(".").removesuffix("[...]")
    if match := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", message, re.DOTALL):
        field = f"{field}.{match[2][:100]}".removeprefix(".")
        if match[1] == "missing required":
            return invalid(field, "is required.")
        return Problem(422, "unknown_field", f"`{field}` is not a known field. Check or remove it.", field)
    if match := re.fullmatch(r"Expected `(?:array|object)` of length <= (\d+)", message):
        return invalid(field or "body", f"can have at most {int(match[1]):,} items.")
    for pattern, words in PATTERN_IN_WORDS.items():
        if repr(pattern) in message:
            return invalid(field, f"must be {words}.")
    return invalid(field or "body", f"is wrong: {message[:1].lower()}{message[1:300]}.")
