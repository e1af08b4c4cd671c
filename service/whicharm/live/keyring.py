"""Redis's copy of the keyring, for workers that cannot reach SQL or have yet to read a new key there."""

import hmac
from dataclasses import dataclass

import msgspec

from whicharm.live.keys import KEYRING, REVOKED_KEYS
from whicharm.live.store import Store
from whicharm.model.ids import Signer
from whicharm.model.named_keys import Keyring


@dataclass
class RedisKeyring:
    """It is signed, so that whoever can write to Redis cannot make themselves an admin."""

    store: Store
    signer: Signer

    def version(self) -> int:
        return int(self.store.command("HGET", KEYRING, "version") or 0)

    def read(self) -> Keyring:
        """Returns an empty keyring if Redis has none of this installation."""
        text, signature = self.store.command("HMGET", KEYRING, "keyring", "signature")
        if text is None or not hmac.compare_digest(self._signature(text), signature or b""):
            return Keyring()
        return msgspec.json.decode(text, type=Keyring)

    def write(self, keyring: Keyring) -> None:
        text = msgspec.json.encode(keyring)
        fields = "version", keyring.version, "keyring", text, "signature", self._signature(text)
        self.store.command("HSET", KEYRING, *fields)

    def note_revoked(self, digest: str) -> None:
        """Remembers it for good, since SQL forgets if it is restored from a backup."""
        self.store.command("SADD", REVOKED_KEYS, digest)

    def revoked(self) -> set[str]:
        return {digest.decode() for digest in self.store.command("SMEMBERS", REVOKED_KEYS)}

    def _signature(self, text: bytes) -> bytes:
        return hmac.digest(self.signer.derive(b"keyring"), text, "sha256")
