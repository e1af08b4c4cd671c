"""The links in Redis, as the writer and admins see them. Callers hold the SQL lock of the links' shard."""

from collections.abc import Sequence
from itertools import chain

from whicharm.live import keys
from whicharm.live.calls import Argument, pages
from whicharm.live.store import Store, Unavailable
from whicharm.model import events
from whicharm.model.experiment import LINK_SHARD, new_token

_KEYS = keys.of_shard(LINK_SHARD)


def suspend(store: Store) -> None:
    """Stops every call that needs links, until they are loaded again."""
    store.run("suspend_links", (_KEYS.status, _KEYS.stamps, _KEYS.loads))


def loaded_through(store: Store) -> int | None:
    """Returns the number of the last link that a load under way has added, or None if none is under way."""
    number = store.command("HGET", _KEYS.loads, "links")
    return None if number is None else int(number)


def load(store: Store, before: int | None, after: int | None, pairs: Sequence[tuple[bytes, bytes]]) -> None:
    """Adds accounts' devices, and moves `loaded_through` from `before` to `after`.

    A load starts from None, which empties Redis, and ends with None, from when the links are served.
    An account with an empty device is a placeholder.
    """
    script_keys = _KEYS.status, _KEYS.stamps, _KEYS.loads, _KEYS.links
    steps = [(before, words) for words in pages(list(chain.from_iterable(pairs)))]
    for reached, words in [*steps, (after, ())]:
        arguments: dict[str, Argument] = {"before": _text(before), "after": _text(reached)}
        if not store.run("load_links", script_keys, arguments, words):
            raise Unavailable("Redis lost data while it was being loaded")


def erase(store: Store, hashes: dict[str, bytes]) -> None:
    """Removes the links of some ids, and logs an `Erasure` for SQL. `hashes` is by user id."""
    arguments: dict[str, Argument] = {
        "token": new_token(),
        "event": events.encode(events.Erasure(list(hashes))),
    }
    store.run("erase_links", (_KEYS.events, _KEYS.links), arguments, list(hashes.values()))


def count_ids(store: Store) -> tuple[bytes, int]:
    """Returns the id of the stream's last entry, if any, and how many ids were linked with it."""
    last_id, count = store.run("count_links", (_KEYS.events, _KEYS.links))
    return last_id, count


def _text(number: int | None) -> str:
    return "" if number is None else str(number)
