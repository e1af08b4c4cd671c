"""Types for work that needs Redis, written as generators so that many pieces can share a round trip."""

from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from whicharm.live import lua

T = TypeVar("T")
Argument = bytes | str | int | float

# ElastiCache Serverless refuses a command of 4,000 arguments. This leaves room for keys and a header.
MAX_ARGUMENTS = 3600


class Call(NamedTuple):
    script: str
    keys: Sequence[bytes]
    arguments: Mapping[str, Argument] = {}  # by the names that the script gives them
    items: Sequence[Argument] = ()  # the fields of each item in turn, as the script's loop names them
    logs_in: int | None = None  # the shard in whose stream it may make a claim

    def by_digest(self) -> tuple[Argument, ...]:
        """Returns the EVALSHA command."""
        script = lua.script(self.script)
        arguments = map(self.arguments.__getitem__, script.argument_names)
        return "EVALSHA", script.digest, len(self.keys), *self.keys, *arguments, *self.items

    def in_full(self) -> tuple[Argument, ...]:
        """Returns the EVAL command, which carries the script's source, for a server that lacks it."""
        _, _, *rest = self.by_digest()
        return "EVAL", lua.script(self.script).source, *rest


class Claim(NamedTuple):
    """An entry in a shard's stream, which must be safe from a failover before its caller is answered."""

    shard: int
    cursor: bytes
    waited_seconds: float = 0  # already spent waiting for replicas, in the round trip that logged it


# One piece of work. It yields a call or a claim, and is sent the reply or thrown Unavailable.
# During a long computation it yields None wherever it may be paused.
# To make several calls in one round trip, it yields a `Work`, and is sent its result.
Steps = Generator[Call | Claim | Generator[Any, Any, Any] | None, Any, T]
# A batch of `Steps` run together. It yields claims, and is sent those that were confirmed.
# It yields an empty collection just to give other requests a turn.
Work = Generator[Collection[Claim], Collection[Claim], T]


def pages(items: Sequence[T], size: int = MAX_ARGUMENTS) -> list[Sequence[T]]:
    """Splits the items into consecutive slices of at most `size`."""
    return [items[start : start + size] for start in range(0, len(items), size)]
