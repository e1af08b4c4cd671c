"""Checks that the application sends what an experiment reads of a context: for its audience, and to store."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from whicharm.inference.health import Check
from whicharm.model.names import plain_spelling

# The checks go by about so many of the latest calls, so they pass again soon after a fault is mended.
LATEST_CALLS = 200
_LEAST_CALLS = 50
_NEARLY_ALL = 0.9


class Turnout(Struct, frozen=True, omit_defaults=True):
    """Of the latest calls that an audience judged, how many it excluded for want of each attribute."""

    calls: float = 0
    lacked: dict[str, float] = {}

    def plus(self, calls: int, lacked: Mapping[str, int]) -> "Turnout":
        """Returns the turnout with newer calls added. The earlier ones fade to make room for them."""
        kept = min(max(LATEST_CALLS - calls, 0) / max(self.calls, 1), 1)
        faded = {name: kept * count for name, count in self.lacked.items() if kept * count >= 0.5}
        added = {name: faded.get(name, 0) + count for name, count in lacked.items()}
        return Turnout(kept * self.calls + calls, faded | added)


def audience_check(turnout: Turnout, attributes: Collection[str], trials: int) -> Check:
    """Fails if nearly every call lacks one of the audience's `attributes`.

    That is serious only with no trials. Those that there are can be trusted, and the audience may be rare.
    """
    least = _NEARLY_ALL * turnout.calls
    names = [name for name, count in turnout.lacked.items() if name in attributes and count >= least]
    if turnout.calls < _LEAST_CALLS or not names:
        return Check("audience", True, "The audience is not known to lack an attribute.")
    message = (
        f"Nearly all of the latest visitors were excluded for want of “{'” and “'.join(names)}”."
        " Send it in `context` with every call, under that name, and in the type and letter case that the"
        " `audience` has."
    )
    return Check("audience", False, message, is_serious=not trials)


def attributes_check(attributes: Sequence[str], latest: Sequence[Mapping[str, object]]) -> Check:
    """Warns of the attributes that none of the `latest` stored contexts has."""
    sent = {name for context in latest for name, value in context.items() if value is not None}
    misnamed = {plain_spelling(name): name for context in latest for name in context if name not in sent}
    faults = [
        f"The attribute “{name}” comes as “{other}”. Send it under its declared name."
        if (other := misnamed.get(plain_spelling(name)))
        else f"The attribute “{name}” came with none of the latest decisions. Send it in `context`."
        for name in attributes
        if name not in sent and len(latest) >= _LEAST_CALLS
    ]
    return Check("attribute_values", not faults, " ".join(faults) or "No attribute is known to be left out.")
