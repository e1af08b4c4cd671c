"""/choose in an installation with a million links, against one with none."""

import os
import time
from contextlib import contextmanager
from functools import partial
from itertools import count

from benchmarks.speed.rig import KEYS, Measured, alternate, ratio
from tests.support.servers import serve

LINKS = int(os.environ.get("LINKS", 1_000_000))


@contextmanager
def _service(folder):
    with serve(folder, env=KEYS) as server:
        yield Measured(server)


def _link_all(ours):
    """The experiment enrols nobody, so that the history holds only the links."""
    ours.create("closed", traffic=0)
    for start in range(1, LINKS + 1, 1000):
        # As in requests.lua. The names are scattered, as real ids are in SQL's indexes.
        names = (f"{number * 2654435761 % 2**32:08x}" for number in range(start, start + 1000))
        requests = [
            {"experiment": "closed0", "user_id": f"{name}-account", "anonymous_id": f"{name}-device"}
            for name in names
        ]
        ours.server.post("/choose/batch", {"requests": requests})
    ours.settle()


def links(folder):
    """Each round has an experiment of its own, so that every linked person is new to it."""

    def choose(service, form):
        service.create(name := f"round{next(rounds)}-", trials=10_000)
        return service.choose(name, form=form)

    rounds = count()
    with _service(folder / "plain") as plain, _service(folder / "links") as ours:
        _link_all(ours)
        found = alternate(
            {
                "plain": partial(choose, plain, "choose"),
                "users with no link": partial(choose, ours, "choose"),
                "linked people": partial(choose, ours, "known"),
            }
        )
        started = time.monotonic()
        assert ours.server.run("rebuild").returncode == 0
        print(f"  `whicharm rebuild` took {time.monotonic() - started:.0f} s")
    for label in list(found)[1:]:
        ratio(
            f"{label} among {LINKS:,} links, to plain", found[label].rate / found["plain"].rate, at_least=0.6
        )
