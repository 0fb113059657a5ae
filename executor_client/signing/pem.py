"""Reads private keys from PEM text, in the shapes that files and environment variables give it.

Line breaks may be CRLF, spaces or a written-out backslash and n, and whatever lies between the blocks is ignored.

Invariants: a damaged key is an error and is never passed over, since the order decides which key signs. An error names
a key by its position, and quotes none of it.
"""

import codecs
import re
from base64 import b64decode
from collections.abc import Sequence
from typing import cast

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_der_private_key

from executor_client.signing.errors import SigningMisconfigured
from executor_client.signing.keys import PrivateKey, UnfitKey, algorithm_of

_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----(.*?)-----END \1-----", re.DOTALL)
_MARKER = re.compile(r"-(?:BEGIN|END) ")
_LINE_BREAKS = re.compile(r"\s|\\[nr]")


def private_keys(texts: Sequence[str | bytes]) -> list[PrivateKey]:
    blocks = [block for text in texts for block in _blocks(text)]
    if not blocks:
        raise SigningMisconfigured("give at least one signing key")
    keys = []
    for position, (label, content) in enumerate(blocks, 1):
        try:
            keys.append(_key(label, content))
        except UnfitKey as fault:
            raise SigningMisconfigured(f"signing key {position} {fault}") from None
    return keys


def _blocks(text: str | bytes) -> list[tuple[str, str]]:
    if isinstance(text, bytes):
        is_wide = text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell redirects
        text = text.decode("utf-16" if is_wide else "utf-8", errors="replace")
    if not isinstance(text, str):
        raise SigningMisconfigured(f"a signing key must be PEM text, as str or bytes, not {type(text).__name__}")
    if not text.strip():
        raise SigningMisconfigured("a signing key is empty")
    blocks = _BLOCK.findall(text)
    if len(_MARKER.findall(text)) != 2 * len(blocks):
        raise SigningMisconfigured("a signing key is cut short: its BEGIN or END line is missing or damaged")
    if keys := [(label, content) for label, content in blocks if label != "EC PARAMETERS"]:
        return keys
    raise SigningMisconfigured("a signing key is not PEM: give the text with its BEGIN line, not a path or base64")


def _key(label: str, content: str) -> PrivateKey:
    if "ENCRYPTED" in label or "Proc-Type:" in content:
        raise UnfitKey("is encrypted; decrypt it with `openssl pkey`")
    if "PUBLIC" in label or "CERTIFICATE" in label:
        raise UnfitKey("is a public key or a certificate; give the private key")
    if "OPENSSH" in label:
        raise UnfitKey("is in OpenSSH's format; make one with `openssl genpkey`")
    try:
        key = load_der_private_key(b64decode(_LINE_BREAKS.sub("", content), validate=True), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise UnfitKey("is damaged, or is no private key of a supported kind") from None
    algorithm_of(key.public_key())
    return cast(PrivateKey, key)
