"""Turns a callback or an event into what the database may see, and back.

Invariants: only digests and ciphertext leave this file, so no statement, driver log or database error can hold a URL,
a credential or an id. A ciphertext opens only in the row that it was made for. The first key seals; every key opens.

This is a stored format. Whatever it has written must open in every later version.
"""

import base64
import hashlib
import hmac
import json
import os
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from executor_client.core.callbacks import Callback, Key
from executor_client.sql.errors import Altered, StoreMisconfigured, Unreadable

_FORMAT = b"a2a-callback-guard/1"
_FIELDS = ("url", "token", "scheme", "credentials", "version")
_KEY_BYTES, _NONCE_BYTES = 32, 12
_HOW = "make one with `openssl rand -base64 32`"


class Sealed(NamedTuple):
    id: bytes
    task: bytes
    key_id: str
    ciphertext: bytes


def task_digest(task_id: str) -> bytes:
    return hashlib.sha256(task_id.encode(errors="surrogatepass")).digest()


@lru_cache(maxsize=1024)
def row_ids(key: Key, agent: str) -> tuple[bytes, bytes]:
    """A new callback's id, and the one that it has if it was stored before agents were kept apart."""
    return hashlib.sha256(_to_json([*key, agent])).digest(), hashlib.sha256(_to_json(key)).digest()


class Keyring:
    def __init__(self, keys: str | Sequence[str]) -> None:
        texts = keys.replace(",", " ").split() if isinstance(keys, str) else keys
        if not texts:
            raise StoreMisconfigured(f"the callback store needs an encryption key; {_HOW}")
        secrets = [_decode(text, position) for position, text in enumerate(texts, 1)]
        self._ciphers = {hashlib.sha256(_FORMAT + secret).hexdigest()[:16]: AESGCM(secret) for secret in secrets}
        self.ids = tuple(self._ciphers)
        self._digest_key = hmac.digest(secrets[0], _FORMAT + b"digest", "sha256")

    def seal(self, callback: Callback, row: bytes) -> Sealed:
        task = task_digest(callback.key.task_id)
        plaintext = _to_json({"key": callback.key} | {name: getattr(callback, name) for name in _FIELDS})
        return Sealed(row, task, *self.encrypt(plaintext, row + task))

    def open(self, sealed: Sealed, *, finished: bool = False) -> Callback:
        fields = json.loads(self.decrypt(sealed.key_id, sealed.ciphertext, sealed.id + sealed.task, "callback"))
        return Callback(Key(*fields["key"]), **{name: fields[name] for name in _FIELDS}, finished=finished)

    def encrypt(self, plaintext: bytes, place: bytes) -> tuple[str, bytes]:
        """The key's id, and a ciphertext that opens only with the same `place`."""
        nonce = os.urandom(_NONCE_BYTES)
        return self.ids[0], nonce + self._ciphers[self.ids[0]].encrypt(nonce, plaintext, _FORMAT + place)

    def decrypt(self, key_id: str, ciphertext: bytes, place: bytes, what: str = "event") -> bytes:
        if key_id not in self._ciphers:
            raise missing_key(what, key_id)
        try:
            return self._ciphers[key_id].decrypt(ciphertext[:_NONCE_BYTES], ciphertext[_NONCE_BYTES:], _FORMAT + place)
        except (InvalidTag, ValueError):  # the latter for one too short to hold a nonce
            raise Altered(f"a stored {what} was altered, or copied from another row") from None

    def digest(self, *texts: str) -> str:
        """For what could be guessed from a plain digest, such as a hostname. It changes with the first key."""
        return hmac.digest(self._digest_key, _to_json(texts), "sha256")[:12].hex()


def missing_key(what: str, key_id: str) -> Unreadable:
    return Unreadable(f"a stored {what} needs the encryption key {key_id!r}, which is not among `keys`")


def _to_json(value: object) -> bytes:
    """Without escapes, which would give two lone surrogates the same spelling as the character that they pair into."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")


def _decode(text: str, position: int) -> bytes:
    try:
        secret = base64.b64decode(text.strip(), altchars="-_", validate=True)
    except (AttributeError, ValueError):
        secret = b""
    if len(secret) != _KEY_BYTES:
        raise StoreMisconfigured(f"encryption key {position} is not {_KEY_BYTES} bytes in base64; {_HOW}")
    return secret
