"""Signed decision ids, and the keyed hash that stands for a user in Redis."""

import hashlib
import hmac
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable
from dataclasses import dataclass, field

from whicharm.model.requests import PLACEHOLDERS, Person
from whicharm.model.trial import Assignment, decode_from_id, encode_for_id
from whicharm.problems import unknown_decision

# The first letter of an id is its format version.
FORMAT = "a"

USER_HASH_BYTES = 16
EVENT_HASH_BYTES = 12

_EXPERIMENT_BYTES = 8
_SIGNATURE_BYTES = 12
# Ids are URL-safe base64. The wrappers in the module `base64` cost more than the encoding itself.
_TO_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Signer:
    """Signs decision ids and hashes user ids, with the installation's secret."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._signature = hashlib.blake2s(key=secret, digest_size=_SIGNATURE_BYTES, person=b"decision")
        self._user = hashlib.blake2s(key=secret, digest_size=USER_HASH_BYTES, person=b"user")

    def decision_id(self, experiment_id: int, assignment: Assignment | None) -> str:
        """Returns a decision's id. `assignment` is None if no variant was drawn."""
        body = experiment_id.to_bytes(_EXPERIMENT_BYTES) + encode_for_id(assignment)
        return FORMAT + self._sign(body).decode()

    def decision_ids(self, experiment_id: int, encoded: Iterable[bytes]) -> list[str]:
        """Returns `decision_id` for many assignments, each given as `encode_for_id` gives it."""
        start, new_signature, lines = experiment_id.to_bytes(_EXPERIMENT_BYTES), self._signature.copy, [b""]
        for assignment in encoded:
            signature = new_signature()
            signature.update(body := start + assignment)
            lines.append(b2a_base64(body + signature.digest()))
        return FORMAT.encode().join(lines).translate(_TO_URL_SAFE).decode().split("\n")[:-1]

    def read(self, decision_id: str) -> tuple[int, Assignment | None]:
        """Returns the experiment id and the assignment in a decision id, after checking its signature."""
        try:
            signed = decision_id[1:].encode("ascii")
            body = _body(signed)
        except ValueError:
            raise unknown_decision() from None
        # Comparing whole ids also refuses other spellings of the same bytes.
        if decision_id[:1] != FORMAT or not hmac.compare_digest(self._sign(body), signed):
            raise unknown_decision()
        return int.from_bytes(body[:_EXPERIMENT_BYTES]), decode_from_id(body[_EXPERIMENT_BYTES:])

    def derive(self, purpose: bytes) -> bytes:
        """Returns a secret derived for this purpose, the same on every node."""
        return hashlib.blake2s(key=self._secret, person=purpose).digest()

    def user_hash(self, user_id: str) -> bytes:
        digest = self._user.copy()
        digest.update(user_id.encode())
        return digest.digest()

    def hashes(self, person: Person) -> bytes:
        """Returns the user's hash joined to the device's, if any. Empty if there is no real user id."""
        user_id, device_id = person.user_id, person.device_id
        if user_id is None or user_id in PLACEHOLDERS:
            return b""
        return self.user_hash(user_id) + (self.user_hash(device_id) if device_id else b"")

    def _sign(self, body: bytes) -> bytes:
        """Returns the body followed by its signature, in URL-safe base64."""
        signature = self._signature.copy()
        signature.update(body)
        return b2a_base64(body + signature.digest(), newline=False).translate(_TO_URL_SAFE)


def claimed_experiment(decision_id: str) -> int | None:
    """Returns the experiment id in a decision id, unverified. None if it has not the form of one."""
    try:
        body = _body(decision_id[1:].encode("ascii"))
        decode_from_id(body[_EXPERIMENT_BYTES:])
    except (ValueError, KeyError):
        return None
    return int.from_bytes(body[:_EXPERIMENT_BYTES]) if decision_id[:1] == FORMAT else None


def _body(signed: bytes) -> bytes:
    return a2b_base64(signed.translate(_FROM_URL_SAFE))[:-_SIGNATURE_BYTES]


def event_hash(event_id: str) -> bytes:
    """Returns a short hash of a reward's event id, or empty bytes if it has none."""
    return hashlib.blake2s(event_id.encode(), digest_size=EVENT_HASH_BYTES).digest() if event_id else b""


@dataclass(frozen=True)
class Installation:
    """The id that binds one Redis to one database, and the secret that signs decision ids."""

    id: str
    secret: bytes = field(repr=False)
