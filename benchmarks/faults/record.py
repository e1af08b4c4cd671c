"""What the callers sent and were told, person by person."""

from dataclasses import dataclass, field
from typing import NamedTuple

MAIN, SPEND = "reward", "spend"
DRAWN = ("policy", "sticky", "deferred")
OUTAGE = {"fallback", "503", "500", "cut off", "refused"}
LAYER = ("left", "right")  # the kinds of experiment that share one


class Call(NamedTuple):
    action: str  # choose, defer, expose, reward, identify or erase
    experiment: str | None
    ids: tuple = ()  # those of the person's that were sent
    decision_id: str | None = None  # the one that was sent or drawn
    metric: str | None = None
    event: int = (
        0  # Event n is worth 2ⁿ, so a trial's total tells which it holds, and whether one came twice.
    )
    sent_at: float = 0
    received_at: float = 0
    word: str = ""  # a reason, a status, "cut off" or "refused"
    shown: tuple = ()  # the variant, and any rival


@dataclass(eq=False)
class Person:
    """One with a device comes by their `first_ids` until the two are linked. One with no id comes once."""

    number: int
    user: str | None
    device: str | None
    experiments: list
    first_ids: tuple  # one, unless they have none
    calls: list = field(default_factory=list)
    callers: int = 0  # how many threads are acting for them
    erased_id: str | None = None  # from when it is set, they call no more

    @property
    def ids(self):
        return tuple(filter(None, (self.user, self.device)))

    @property
    def verdict(self):
        """What they make of any duel: 1 for the variant shown first, 0 for its rival, or a tie."""
        return self.number % 3 / 2

    def decisions(self, experiment):
        return [call for call in self.calls if call.experiment == experiment and call.word in DRAWN]

    def linked_at(self):
        """Returns when they were first answered after sending both their ids, if ever."""
        answered = (call for call in self.calls if len(call.ids) == 2 and call.word not in OUTAGE)
        return min((call.received_at for call in answered), default=None)


@dataclass
class Record:
    kinds: dict  # of the experiments, by name
    people: list = field(default_factory=list)
    # The periods whose events a restore took back, or that only an emptied Redis held.
    excused: list = field(default_factory=list)

    def is_excused(self, call):
        return any(call.received_at >= start and call.sent_at <= end for start, end in self.excused)

    def is_shaken(self, person):
        """Whether something of theirs may have been taken back, so that they can have two decisions."""
        return any(map(self.is_excused, person.calls))
