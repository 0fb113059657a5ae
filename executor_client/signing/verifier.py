"""Checks a signed callback for its receiver.

Invariants: the host that a token must name comes from the receiver's settings, never from the request, whose sender can
write any Host header. Nothing is remembered of a request until all else about it has been checked.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import httpx
import jwt
from pydantic import ValidationError

from executor_client.core.headers import DELIVERY_ID, SEQUENCE, SIGNATURE
from executor_client.signing.claims import Claims, body_digest, url_digest
from executor_client.signing.errors import Rejected, SigningMisconfigured
from executor_client.signing.history import History
from executor_client.signing.published_keys import PublishedKeys
from netpolicy.core.verdict import CallbackRejected, parse_url

_LEEWAY_SECONDS = 60
_MAX_TOKEN_LENGTH = 16384
# PyJWT's own messages may quote the token.
_REASONS: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "the token has expired, or a clock is wrong",
    jwt.ImmatureSignatureError: "the token is dated in the future; a clock is wrong",
    jwt.InvalidAlgorithmError: "the token's algorithm is not that of its key",
    jwt.InvalidSignatureError: "the token's signature is wrong",
}


@dataclass(frozen=True, slots=True)
class Delivery:
    """What the agent signed."""

    id: str
    task_id: str
    sequence: int
    is_duplicate: bool
    """It was handled before, and the agent missed the answer. Answer with success, and do not apply it again."""


class Verifier:
    """Make one for each agent that you trust, and use it on one event loop."""

    def __init__(self, jwks_url: str, *, issuer: str, url: str, http: httpx.AsyncClient | None = None) -> None:
        """`url` is the callback's, as it is registered. `http` fetches the JWKS, such as with a private CA."""
        if not (isinstance(issuer, str) and issuer.strip()):
            raise SigningMisconfigured("the issuer must be the text that the agent's signer was given")
        try:
            self._origin, self._url_digest = f"https://{parse_url(url).authority}", url_digest(url)
        except CallbackRejected as fault:
            raise SigningMisconfigured(f"no callback can have this url: {fault.reason}") from None
        self._issuer = issuer.strip()
        self._keys = PublishedKeys(jwks_url, http)
        self._history = History()

    @asynccontextmanager
    async def receive(
        self, headers: Mapping[str, str], body: bytes, *, target: str | None = None, task_id: str | None = None
    ) -> AsyncIterator[Delivery]:
        """Raises Rejected, or runs the block. The delivery counts as handled unless the block raises.

        `target` is the path and query, still percent-encoded, if the host has several callback URLs.
        `task_id` is the only task to accept.
        """
        if not isinstance(body, bytes | bytearray):
            raise TypeError(f"the body must be the bytes that arrived, not {type(body).__name__}")
        claims = await self._signed_claims(_header(headers, SIGNATURE))
        if claims.iss.strip() != self._issuer:
            raise Rejected("the token is from another issuer")
        if claims.request_url_sha256 != (self._url_digest if target is None else self._digest_at(target)):
            raise Rejected("the token is for another URL")
        if task_id is not None and claims.task_id != task_id:
            raise Rejected("the token is for another task")
        if (claims.delivery_id, str(claims.sequence)) != (_header(headers, DELIVERY_ID), _header(headers, SEQUENCE)):
            raise Rejected("the token is for another delivery")
        if claims.request_body_sha256 != body_digest(body):
            raise Rejected("the token is for another body")
        self._history.spend(claims.jti, claims.exp)
        with self._history.handling(claims.delivery_id) as is_duplicate:
            yield Delivery(claims.delivery_id, claims.task_id, claims.sequence, is_duplicate)

    async def _signed_claims(self, token: str) -> Claims:
        if len(token) > _MAX_TOKEN_LENGTH or not token.isascii():
            raise Rejected("the token is malformed")
        try:
            key, algorithm = await self._keys.get(_key_id(token))
            # The URL's digest names the receiver more exactly than any audience.
            payload = jwt.decode(token, key, [algorithm], leeway=_LEEWAY_SECONDS, options={"verify_aud": False})
            return Claims.model_validate(payload)
        except jwt.PyJWTError as error:
            raise Rejected(_REASONS.get(type(error), "the token is malformed")) from None
        except ValidationError:
            raise Rejected("the token lacks the claims of a callback") from None

    def _digest_at(self, target: str) -> str:
        if target.startswith("/"):  # or else it would run on from the host's name
            with suppress(CallbackRejected):
                return url_digest(self._origin + target)
        raise Rejected("the target must be a path that starts with /, and its query")


def _key_id(token: str) -> str:
    with suppress(RecursionError):  # from JSON that is nested too deeply
        if isinstance(key_id := jwt.get_unverified_header(token).get("kid"), str):
            return key_id
    raise Rejected("the token names no key")


def _header(headers: Mapping[str, str], name: bytes) -> str:
    wanted = name.decode()
    values = [value for given, value in headers.items() if given.lower() == wanted.lower()]
    if len(values) != 1:
        raise Rejected(f"the request must have one {wanted} header")
    return values[0]
