"""The conditions on a request's context that say who is in an experiment: their form, checks and meaning."""

import operator
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from whicharm.client.messages import MAX_VALUE_CHARACTERS
from whicharm.model import validation
from whicharm.model.validation import means
from whicharm.problems import invalid

MAX_CONDITIONS, MAX_LISTED = 20, 1000

Op = Literal["in", "not_in", "<", "<=", ">", ">=", "starts_with", "ends_with", "version_at_least"]
Scalar = (
    Annotated[str, Meta(max_length=MAX_VALUE_CHARACTERS, pattern=validation.TEXT)]
    | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
    | Annotated[float, Meta(ge=-1e19, le=1e19)]
    | bool
)
# Says whether a value meets a condition. None is a no for want of a usable value.
_Test = Callable[[Any], bool | None]
# The release's numbers, whether it is final, and the parts of its pre-release.
_Version = tuple[tuple[int, ...], bool, tuple[tuple[bool, int, str], ...]]

LIST_OPS = ("in", "not_in")
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_BOOLEANS = frozenset(("true", "false"))
_NUMBER = re.compile(r"\s{0,8}[-+]?(\d{1,40}\.?\d{0,40}|\.\d{1,40})([eE][-+]?\d{1,2})?\s{0,8}", re.ASCII)
_VERSION = re.compile(r"[vV]?(\d+(?:\.\d+)*)(?:-([0-9A-Za-z.-]+))?(?:\+\S+| \(\S+\))?", re.ASCII)


class Condition(Struct, frozen=True, forbid_unknown_fields=True, eq=False):
    attribute: Annotated[validation.Label, means("A name in `context`.")]
    op: Annotated[Op, means("Only `not_in` holds for a missing value.")]
    value: Annotated[
        Scalar | Annotated[tuple[Scalar, ...], Meta(max_length=MAX_LISTED)],
        means("A list for `in` and `not_in`, a number for a comparison, and otherwise text."),
    ]

    @property
    def values(self) -> tuple[Scalar, ...]:
        return self.value if isinstance(self.value, tuple) else (self.value,)

    @property
    def _meaning(self) -> tuple[str | None, ...]:
        return self.attribute, self.op, *map(spelled, self.values)

    def __eq__(self, other: object) -> bool:
        # Python's own equality would take `true` for 1.
        return isinstance(other, Condition) and self._meaning == other._meaning

    def __hash__(self) -> int:
        return hash(self._meaning)


class Audience:
    """Conditions, compiled to be tried on many contexts."""

    def __init__(self, conditions: Sequence[Condition]) -> None:
        self._tests = [(condition.attribute, _compiled(condition)) for condition in conditions]

    def excludes(self, context: Mapping[str, Any]) -> tuple[str, ...] | None:
        """Returns None if the context meets every condition. Otherwise returns the attributes that it lacks.

        It *lacks* one that is missing, or in a form that cannot meet its condition. It may lack none.
        """
        lacked: tuple[str, ...] | None = None
        for attribute, test in self._tests:
            if not (holds := test(context.get(attribute))):
                lacked = lacked or ()
                if holds is None and attribute not in lacked:
                    lacked += (attribute,)
        return lacked


def spelled(value: object) -> str | None:
    """Returns a value as text, so that 7, 7.0 and "7" are one. None if it is missing or is no scalar."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
        return str(int(value) if value == int(value) else value)
    return None


def _number(value: object) -> float | None:
    if isinstance(value, str):
        if not _NUMBER.fullmatch(value):
            return None
        return int(value) if value.isdigit() else float(value)  # an int keeps every digit of a long id
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if abs(value) <= sys.float_info.max else None


def _version(value: object) -> _Version | None:
    # A float has lost the difference between 2.1 and 2.10.
    text = None if isinstance(value, float) else spelled(value)
    return _parsed_version(text) if text and len(text) <= MAX_VALUE_CHARACTERS else None


@lru_cache(maxsize=1024)
def _parsed_version(text: str) -> _Version | None:
    if not (match := _VERSION.fullmatch(text.strip())):
        return None
    release = list(map(int, match[1].split(".")))
    while release and not release[-1]:
        release.pop()
    parts = re.findall(r"\d+|[a-z]+", (match[2] or "").lower())
    pre_release = tuple((False, int(part), "") if part.isdigit() else (True, 0, part) for part in parts)
    return tuple(release), match[2] is None, pre_release


def _compiled(condition: Condition) -> _Test:
    op, wanted = condition.op, condition.value
    if op in LIST_OPS:
        listed = frozenset(spelled(value) or "" for value in condition.values)
        return _is_in(listed) if op == "in" else lambda value: spelled(value) not in listed
    if op in COMPARISONS:
        return _read_and_compare(_number, COMPARISONS[op], wanted)
    if op == "version_at_least":
        return _read_and_compare(_version, operator.ge, _version(wanted))
    return _read_and_compare(spelled, str.startswith if op == "starts_with" else str.endswith, wanted)


def _read_and_compare(read: Callable[[Any], Any], compare: Callable[[Any, Any], bool], wanted: Any) -> _Test:
    return lambda value: None if (own := read(value)) is None else compare(own, wanted)


def _is_in(listed: frozenset[str]) -> _Test:
    in_any_case, wants_boolean = {text.casefold() for text in listed}, listed <= _BOOLEANS

    def test(value: object) -> bool | None:
        if (text := spelled(value)) in listed:
            return True
        # "PRO" for "pro", or 1 for `true`, is a caller's mistake and no other kind of visitor.
        is_unusable = not text or text.casefold() in in_any_case or (wants_boolean and text not in _BOOLEANS)
        return None if is_unusable else False

    return test


def check_audience(conditions: Sequence[Condition]) -> None:
    """Refuses a condition whose value does not suit its `op`, and conditions that nobody can meet."""
    for place, condition in enumerate(conditions):
        if complaint := misfit(condition):
            raise invalid(f"audience[{place}].value", complaint)
    for attribute, own in _by_attribute(conditions).items():
        # For these, `_candidates` is sure to hold a value that passes if there is any.
        has_list = any(each.op == "in" for each in own)
        bounds = own if has_list else [each for each in own if each.op in COMPARISONS]
        if _passing(bounds) is None:
            complaint = f"has conditions on {attribute!r} that no value meets together, and all must hold."
            raise invalid("audience", complaint)


def misfit(condition: Condition) -> str | None:
    """Returns what the condition's value must be, if it does not suit the `op`."""
    op, value = condition.op, condition.value
    if op in LIST_OPS:
        fits, wanted = (
            isinstance(value, tuple) and bool(value),
            'a list of one value or more, such as ["pro"]',
        )
    elif op in COMPARISONS:
        fits = not isinstance(value, str) and _number(value) is not None
        wanted = "a number, without quotes"
    elif op == "version_at_least":
        fits, wanted = isinstance(value, str) and bool(_version(value)), 'a version in quotes, such as "2.10"'
    else:
        fits, wanted = isinstance(value, str) and bool(value), "text that is not empty"
    return None if fits else f"must be {wanted}, for `{op}`."


def example_context(conditions: Sequence[Condition]) -> dict[str, Scalar]:
    """Returns a context that meets the conditions, as far as one is easily found."""
    found = {attribute: _passing(own) for attribute, own in _by_attribute(conditions).items()}
    return {attribute: "example" if value is None else value for attribute, value in found.items()}


def _by_attribute(conditions: Sequence[Condition]) -> dict[str, list[Condition]]:
    grouped: dict[str, list[Condition]] = {}
    for condition in conditions:
        grouped.setdefault(condition.attribute, []).append(condition)
    return grouped


def _passing(conditions: list[Condition]) -> Scalar | None:
    """Returns a value that meets all of one attribute's conditions, if `_candidates` has one."""
    tests = list(map(_compiled, conditions))
    return next((value for value in _candidates(conditions) if all(test(value) for test in tests)), None)


def _candidates(conditions: list[Condition]) -> Iterator[Scalar]:
    if listed := next((each.values for each in conditions if each.op == "in"), ()):
        yield from listed
        yield from (spelled(value) or "" for value in listed)  # as text, 2.5 is a version too
        return
    bounds: list[Any] = [each.value for each in conditions if each.op in COMPARISONS]
    yield from (bound + step for bound in bounds for step in (0, 1, -1, bound, -bound))
    yield from ((low + high) / 2 for low, high in product(bounds, bounds))
    yield from (each.values[0] for each in conditions if each.op not in LIST_OPS)
    yield "example"
