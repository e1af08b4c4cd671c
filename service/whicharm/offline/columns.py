"""Finds the wanted columns in a header, whatever their case and spacing."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Wanted:
    required: Sequence[str]
    optional: Sequence[str] = ()
    # The headers that a column may stand under, where that is not just its name.
    headers: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def named_in(self, cells: Sequence[str]) -> int:
        keys = set(map(_key, cells))
        return sum(not keys.isdisjoint(map(_key, self._headers(name))) for name in self.required)

    def places(self, header: Sequence[str]) -> dict[str, int]:
        """Raises ValueError with the complaint to show."""
        keys = [_key(cell) for cell in header]
        places, missing = {}, []
        for name in (*self.required, *self.optional):
            accepted = [_key(each) for each in self._headers(name)]
            # The first header is the proper one; among the others there is no telling.
            accepted = accepted[:1] if accepted[0] in keys else accepted
            found = [place for place, key in enumerate(keys) if key in accepted]
            if len({keys[place] for place in found}) > 1:
                both = " and ".join(repr(header[place]) for place in found)
                raise ValueError(f"{both} could each be the {name}. Choose with --{name}-column.")
            if len(found) > 1:
                raise ValueError(f"more than one column is named `{keys[found[0]]}`.")
            if found:
                places[name] = found[0]
            elif name in self.required:
                missing.append(name)
        if missing:
            names = " or ".join(f"`{self._headers(name)[0]}`" for name in missing)
            cells = ", ".join(repr(cell[:40]) for cell in header[:20])
            hints = "".join(f" Name it with --{name}-column." for name in missing[:1] if name in self.headers)
            raise ValueError(f"no column is named {names}. The header has {cells}.{hints}")
        if len(set(places.values())) < len(places):
            raise ValueError(f"one column cannot be two of {', '.join(places)}.")
        return places

    def _headers(self, name: str) -> Sequence[str]:
        return self.headers.get(name, [name])


def _key(name: str) -> str:
    return re.sub(r"[\s_\"\ufeff-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()
