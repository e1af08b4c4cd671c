"""Signed decision ids, and the keyed hash that stands for a user in Redis."""

import hashlib
import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode
from dataclasses import dataclass, field

from whicharm.model.requests import PLACEHOLDERS, Person
from whicharm.problems import unknown_decision

# The first letter of an id is its format version.
FORMAT = "a"

HASH_BYTES = 16  # of a user's hash

_EXPERIMENT_BYTES = 8
_SIGNATURE_BYTES = 12


class Signer:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._signature = hashlib.blake2s(key=secret, digest_size=_SIGNATURE_BYTES, person=b"decision")
        self._user = hashlib.blake2s(key=secret, digest_size=HASH_BYTES, person=b"user")

    def decision_id(self, experiment_id: int, trial: bytes) -> str:
        body = experiment_id.to_bytes(_EXPERIMENT_BYTES) + trial
        signature = self._signature.copy()
        signature.update(body)
        return FORMAT + urlsafe_b64encode(body + signature.digest()).decode()

    def read(self, decision_id: str) -> tuple[int, bytes]:
        """Returns the experiment id and the packed trial in a decision id, after checking its signature."""
        try:
            raw = urlsafe_b64decode(decision_id[1:])
        except ValueError:
            raise unknown_decision() from None
        experiment_id = int.from_bytes(raw[:_EXPERIMENT_BYTES])
        trial = raw[_EXPERIMENT_BYTES:-_SIGNATURE_BYTES]
        # Comparing whole ids also refuses other spellings of the same bytes.
        if not hmac.compare_digest(self.decision_id(experiment_id, trial).encode(), decision_id.encode()):
            raise unknown_decision()
        return experiment_id, trial

    def derive(self, purpose: bytes) -> bytes:
        """Returns a secret derived for this purpose, the same on every node."""
        return hashlib.blake2s(key=self._secret, person=purpose).digest()

    def user_hash(self, user_id: str) -> bytes:
        digest = self._user.copy()
        digest.update(user_id.encode())
        return digest.digest()

    def hashes(self, person: Person) -> bytes:
        """Returns the user's hash, then any device's. It is empty if the id stands for nobody."""
        user_id, device_id = person.user_id, person.device_id
        if user_id is None or user_id in PLACEHOLDERS:
            return b""
        return self.user_hash(user_id) + (self.user_hash(device_id) if device_id else b"")


def event_hash(event_id: str) -> bytes:
    """Returns a short hash of a reward's event id, or empty bytes if it has none."""
    return hashlib.blake2s(event_id.encode(), digest_size=12).digest() if event_id else b""


def enrolment_hash(salt: bytes, hashes: bytes) -> float:
    """Hashes a person to a fixed number in [0, 1), by their device if they have one.

    The salt is an experiment's id or a layer's name, and makes the numbers independent between those.
    """
    digest = hashlib.blake2s(salt + hashes[-HASH_BYTES:], digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


@dataclass(frozen=True)
class Installation:
    """The id that binds one Redis to one database, and the secret that signs decision ids."""

    id: str
    secret: bytes = field(repr=False)
