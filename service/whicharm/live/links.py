"""Makes links, and follows them from the ids in a request to all the ids of that person.

This takes a round trip to the links' shard, which a worker saves until it hears that there are links. So that
none misses one, every shard is told before the first link is made, and then refuses unresolved ids.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from whicharm.live import keys
from whicharm.live.batches import run_pipelined
from whicharm.live.calls import Argument, Call, Claim, Steps
from whicharm.live.confirming import Confirmer
from whicharm.live.keys import Role
from whicharm.live.lua import Reply
from whicharm.live.store import Store, Unavailable
from whicharm.model import events
from whicharm.model.experiment import LINK_SHARD, SHARDS
from whicharm.model.ids import USER_HASH_BYTES, Signer
from whicharm.model.requests import Person
from whicharm.problems import unavailable

# The `Resolved.at` of a call with no ids.
NEEDLESS = b"+inf"

_SHARD = keys.of_shard(LINK_SHARD)
_KEYS = _SHARD.stamps, _SHARD.events, _SHARD.has_links, _SHARD.links


class Identity(Struct, frozen=True, gc=False):
    """A person, as Redis knows them. Both kinds of hash are empty for nobody, and for a placeholder."""

    # Joined, in the order in which their decisions take precedence: the id sent, the account, its devices.
    hashes: bytes
    anchor: bytes  # the one that `traffic` and layers go by: the first device, or else the only id
    has_met_links: bool = False  # if so, their anchor may once have been another
    stand_in: str | None = None  # the device that was sent, if it takes the place of a placeholder account


class Resolved(NamedTuple):
    at: bytes  # by the clock of the links' shard, for the scripts; empty if no links are known to exist
    identities: list[Identity]


class Resolver:
    def __init__(self, confirmer: Confirmer, signer: Signer) -> None:
        self._confirmer = confirmer
        self._signer = signer
        self.are_in_use = False

    def resolve(self, people: Sequence[Person]) -> Steps[Resolved]:
        """Links those who come with two ids, and then returns everybody's identity."""
        sent = list(map(self._signer.hashes, people))
        pairs = [(each.user_id, each.device_id) for each in people if each.device_id and each.user_id]
        if not (pairs or self.are_in_use):
            return Resolved(b"", list(map(Identity, sent, sent)))
        at, found = yield from self._ask(sent, events.encode(events.Links(pairs)) if pairs else b"")
        return Resolved(at, list(map(_identity, sent, found, (each.device_id for each in people))))

    def as_sent(self, person: Person) -> Identity:
        """Returns the identity to go by while links cannot be read."""
        hashes = self._signer.hashes(person)
        return Identity(hashes, hashes[-USER_HASH_BYTES:])

    def resolve_or_refuse(self, people: Sequence[Person]) -> Steps[Resolved]:
        """Like `resolve`, but raises a Problem if Redis cannot answer."""
        try:
            return (yield from self.resolve(people))
        except Unavailable as error:
            raise unavailable(f"Redis cannot follow links: {error}. Sending it again is safe.") from error

    def resolve_hashes(self, users: list[bytes]) -> Steps[Resolved]:
        at, found = yield from self._ask(users, b"")
        return Resolved(at, list(map(_identity, users, found)))

    def _ask(self, sent: list[bytes], event: bytes) -> Steps[tuple[bytes, list[bytes]]]:
        """Returns the time, and the person that `resolve.lua` gives for each item."""
        if not (items := list(filter(None, sent))):
            return NEEDLESS, sent
        token = self._confirmer.token(LINK_SHARD)
        arguments: dict[str, Argument] = {"token": token, "event": event, "is_announced": 0}
        status, *reply = yield Call("resolve", _KEYS, arguments, items, LINK_SHARD)
        if status == Reply.UNANNOUNCED:
            told = yield run_pipelined(self._confirmer, list(map(self._announce, range(SHARDS))))
            if not all(each is True for each in told):
                raise Unavailable("the first link needs every shard")
            status, *reply = yield Call("resolve", _KEYS, arguments | {"is_announced": 1}, items, LINK_SHARD)
        if status == Reply.LOADING:
            raise Unavailable("the links are being loaded from the history")
        self.are_in_use = True
        claim, at, found = reply
        if claim:
            yield Claim(LINK_SHARD, claim)
        if len(items) < len(sent):
            each_found = iter(found)
            found = [each and next(each_found) for each in sent]
        return at, found

    def _announce(self, number: int) -> Steps[bool]:
        """Tells a shard to expect links. Returns whether it surely does."""
        shard = keys.of_shard(number)
        script_keys = shard.stamps, shard.events, shard.has_links
        try:
            arguments = {"token": self._confirmer.token(number)}
            if claim := (yield Call("expect_links", script_keys, arguments, (), number)):
                yield Claim(number, claim)
        except Unavailable:
            return False
        return True


def hashes_of(store: Store, user: bytes) -> list[bytes]:
    """Returns a person's `Identity.hashes` one by one, for a caller that does not wait for replicas."""
    status, *reply = store.run("resolve", _KEYS, {"token": "", "event": "", "is_announced": 0}, (user,))
    return split_hashes(_identity(user, reply[2][0] if status == Reply.OK else b"").hashes or user)


def _identity(sent: bytes, found: bytes, device_id: str | None = None) -> Identity:
    """Reads the person that `resolve.lua` found for the hashes `sent`."""
    user = sent[:USER_HASH_BYTES]
    if not found:
        return Identity(user, user, user != sent)
    if len(found) % USER_HASH_BYTES:
        if not (device := sent[USER_HASH_BYTES:]) or found[1:] == Role.PLACEHOLDER:
            return Identity(b"", b"")
        own = _identity(device, found[1:])
        return Identity(own.hashes, own.anchor, True, device_id)
    anchor = found[USER_HASH_BYTES : 2 * USER_HASH_BYTES] or user
    return Identity(starting_with(user, found), anchor, True)


def starting_with(first: bytes, hashes: bytes) -> bytes:
    """Moves one of the joined hashes to the front."""
    if hashes.startswith(first):
        return hashes
    return first + b"".join(each for each in split_hashes(hashes) if each != first)


def split_hashes(hashes: bytes) -> list[bytes]:
    return [hashes[start : start + USER_HASH_BYTES] for start in range(0, len(hashes), USER_HASH_BYTES)]
