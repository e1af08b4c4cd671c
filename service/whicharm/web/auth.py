"""The unnamed keys, which come from the environment or the data folder."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Keys:
    admin: tuple[str, ...]
    viewer: tuple[str, ...]
    client: tuple[str, ...]
    public: tuple[str, ...] = ()
