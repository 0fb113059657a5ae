"""Signs each attempt with a JWT of its own.

A token is dated a minute back and expires a minute ahead, so that a receiver whose clock is off either way takes it
even if its library allows no leeway.

Invariants: the first key signs, and all are published. The token is in its own header exactly once. It is also the
bearer token only if the caller asked for Bearer without credentials, and nothing else has set Authorization.
"""

import secrets
import time
from collections.abc import Callable

import jwt

from executor_client.core.headers import SIGNATURE, Headers
from executor_client.core.signer import Attempt
from executor_client.signing.claims import Claims, body_digest, url_digest
from executor_client.signing.errors import SigningMisconfigured
from executor_client.signing.jwks_app import JwksApp
from executor_client.signing.keys import public_jwk
from executor_client.signing.pem import private_keys

_VALID_SECONDS = 60


class JwtSigner:
    """Pass it as `signer=`. Each of `keys` is PEM text with one or more private keys. `issuer` names the agent.

    `audience` becomes the claim `aud`. It is text, or a function from a callback's URL to text or None.
    """

    def __init__(
        self, *keys: str | bytes, issuer: str, audience: str | Callable[[str], str | None] | None = None
    ) -> None:
        if not (isinstance(issuer, str) and issuer.strip()):
            raise SigningMisconfigured("the issuer must be text that names the agent, such as its URL")
        if not (audience is None or callable(audience) or (isinstance(audience, str) and audience.strip())):
            raise SigningMisconfigured("the audience must be text, or a function from a callback's URL to text")
        self.issuer, self._audience = issuer.strip(), audience
        loaded = private_keys(keys)
        jwks = [public_jwk(key) for key in loaded]
        self._key, self._algorithm, self._key_id = loaded[0], jwks[0]["alg"], jwks[0]["kid"]
        self.jwks = {"keys": list({jwk["kid"]: jwk for jwk in jwks}.values())}
        """The public keys."""
        self.jwks_app = JwksApp(self.jwks)
        """An ASGI application that serves them."""

    def sign(self, attempt: Attempt) -> Headers:
        callback, token = attempt.callback, self._token(attempt)
        headers = [header for header in attempt.headers if header[0].lower() != SIGNATURE.lower()]
        headers.append((SIGNATURE, token))
        wants_bearer = callback.scheme.lower() == "bearer" and not callback.credentials
        if wants_bearer and all(name.lower() != b"authorization" for name, _ in headers):
            headers.append((b"Authorization", b"Bearer " + token))
        return headers

    def _token(self, attempt: Attempt) -> bytes:
        now = int(time.time())
        claims = Claims(
            iss=self.issuer,
            iat=now - _VALID_SECONDS,
            exp=now + _VALID_SECONDS,
            jti=secrets.token_hex(16),
            task_id=attempt.callback.key.task_id,
            delivery_id=attempt.delivery_id,
            sequence=attempt.sequence,
            request_url_sha256=url_digest(attempt.callback.url),
            request_body_sha256=body_digest(attempt.body),
        )
        audience = self._audience(attempt.callback.url) if callable(self._audience) else self._audience
        payload = claims.model_dump() | ({"aud": audience.strip()} if audience else {})
        return jwt.encode(payload, self._key, self._algorithm, {"kid": self._key_id}).encode()
