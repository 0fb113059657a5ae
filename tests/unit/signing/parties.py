"""Keys, signed requests, and a JWKS server in memory."""

import asyncio
from functools import cache

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from executor_client.core.callbacks import Callback, Key
from executor_client.core.headers import DELIVERY_ID, SEQUENCE
from executor_client.core.signer import Attempt
from executor_client.signing import JwtSigner, Verifier

ISSUER, URL = "https://agent.example.com/", "https://hooks.example.com/a2a"
JWKS_URL = f"{ISSUER}.well-known/jwks.json"
HEADER, BODY = "X-A2A-Callback-JWT", b'{"state":"working"}'
ALGORITHMS = {
    "RS256": lambda: rsa.generate_private_key(65537, 2048),
    "ES256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "ES384": lambda: ec.generate_private_key(ec.SECP384R1()),
    "ES512": lambda: ec.generate_private_key(ec.SECP521R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate,
}


def key(algorithm="ES256", name=""):
    return _key(algorithm, name)


@cache
def _key(algorithm, name):
    return ALGORITHMS[algorithm]()


def pem(private_key, form="PKCS8", password=None):
    encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    form = getattr(serialization.PrivateFormat, form)
    return private_key.private_bytes(serialization.Encoding.PEM, form, encryption).decode()


def public_pem(private_key):
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return private_key.public_key().public_bytes(serialization.Encoding.PEM, form).decode()


def signer(*keys, issuer=ISSUER):
    return JwtSigner(*map(pem, keys or [key()]), issuer=issuer)


def signed(by=None, url=URL, delivery_id="delivery", body=BODY):
    """The headers of one attempt."""
    headers = [(DELIVERY_ID, delivery_id.encode()), (SEQUENCE, b"1")]
    attempt = Attempt(Callback(Key("task", "config"), url), delivery_id, 1, headers, body)
    return {name.decode(): value.decode() for name, value in (by or signer()).sign(attempt)}


class Receiving(Verifier):
    """Its agent's server gives `published`, a JWKS or a response or an error, after `seconds`."""

    def __init__(self, agent=None, url=URL):
        self.published, self.seconds, self.fetches = (agent or signer()).jwks, 0, 0
        http = httpx.AsyncClient(transport=httpx.MockTransport(self._serve), follow_redirects=True)
        super().__init__(JWKS_URL, issuer=ISSUER, url=url, http=http)

    async def take(self, headers, body=BODY, **options):
        async with self.receive(headers, body, **options) as delivery:
            return delivery

    async def _serve(self, request):
        assert request.url == JWKS_URL
        self.fetches += 1
        await asyncio.sleep(self.seconds)
        if isinstance(self.published, Exception):
            raise self.published
        return httpx.Response(200, json=self.published) if isinstance(self.published, dict) else self.published
