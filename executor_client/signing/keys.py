"""Which keys may sign, the one algorithm of each, and its public half as a JWK.

Invariant: the algorithm follows from the key, never from a token.
"""

import json
from hashlib import sha256

from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from jwt import get_algorithm_by_name
from jwt.utils import base64url_encode

PrivateKey = rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey | ed25519.Ed25519PrivateKey
PublicKey = rsa.RSAPublicKey | ec.EllipticCurvePublicKey | ed25519.Ed25519PublicKey

_MIN_RSA_BITS = 2048
_CURVES = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}
_THUMBPRINTED = ("crv", "e", "kty", "n", "x", "y")  # RFC 7638 and 8037, in their order


class UnfitKey(ValueError):
    """The message goes on from "the key"."""


def algorithm_of(public_key: object) -> str:
    if isinstance(public_key, rsa.RSAPublicKey):
        if public_key.key_size < _MIN_RSA_BITS:
            raise UnfitKey(f"is too weak: RSA needs {_MIN_RSA_BITS} bits, and it has {public_key.key_size}")
        return "RS256"
    if isinstance(public_key, ec.EllipticCurvePublicKey) and public_key.curve.name in _CURVES:
        return _CURVES[public_key.curve.name]
    if isinstance(public_key, ed25519.Ed25519PublicKey):
        return "EdDSA"
    raise UnfitKey("is of an unsupported kind; use RSA, Ed25519, or EC on P-256, P-384 or P-521")


def public_jwk(key: PrivateKey) -> dict[str, str]:
    """Its `kid` is its thumbprint, so every replica names a key alike."""
    algorithm = algorithm_of(key.public_key())
    exported = get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True)
    members = {name: exported[name] for name in _THUMBPRINTED if name in exported}
    thumbprint = sha256(json.dumps(members, separators=(",", ":")).encode()).digest()
    return members | {"kid": base64url_encode(thumbprint).decode(), "alg": algorithm, "use": "sig"}
