from dataclasses import dataclass, field


@dataclass(frozen=True)
class Installation:
    """What ties one Redis to one database, and signs their decision ids."""

    id: str
    secret: bytes = field(repr=False)
