"""Refuses a new variant, segment, feature or tag whose name is invisible, or looks the same as another's.

Only new names are checked, so an experiment that has such names already can still be changed.
"""

import unicodedata

from whicharm.model.definition import Definition
from whicharm.problems import invalid

# Invisible characters that are not in Unicode's category of format characters.
_BLANKS = frozenset("\u034f\u115f\u1160\u2800\u3164\ufe0e\ufe0f\uffa0")
_MOST_QUOTED = 30
_SEPARATORS = str.maketrans("", "", "-_. ")


def plain_spelling(name: str) -> str:
    """Returns a name without case or separators, so that `deviceType` and `device_type` are alike."""
    return name.casefold().translate(_SEPARATORS)


def check_new_names(definition: Definition, before: Definition | None = None) -> None:
    for field, names in _names(definition).items():
        stored = set(_names(before)[field]) if before else set()
        by_look = {look(name): name for name in stored.intersection(names)}
        for name in names:
            if name in stored:
                continue
            if not (seen := look(name)):
                raise invalid(field, f"has a blank name, {_quoted(name)}.")
            if (twin := by_look.setdefault(seen, name)) != name:
                cause = "differ only in spaces, invisible characters or Unicode form"
                raise invalid(
                    field,
                    f"would have {_quoted(twin)} and {_quoted(name)}, which {cause}. Use one spelling.",
                )


def _names(definition: Definition) -> dict[str, list[str]]:
    return {
        "variants": [variant.name for variant in definition.variants],
        "segments": list(definition.segments),
        "features": list(definition.features),
        "attributes": list(definition.attributes),
        "tags": list(definition.tags),
    }


def look(name: str) -> str:
    """Returns a name as it appears: normalised, without invisible characters or extra spaces."""
    visible = "".join(char for char in name if unicodedata.category(char) != "Cf" and char not in _BLANKS)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def shortened(name: str, most: int) -> str:
    """Cuts a name to `most` characters by dropping its middle, since alike names often differ at the end."""
    return name if len(name) <= most else f"{name[: most // 2]}…{name[-most // 2 + 1 :]}"


def _quoted(name: str) -> str:
    """Quotes a name, with only its invisible characters escaped."""
    return repr(shortened(name, _MOST_QUOTED))
