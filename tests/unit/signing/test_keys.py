"""Keys as people supply them, and the JWKS that publishes them."""

import base64
import textwrap
import traceback
from pathlib import Path

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa, x25519
from starlette.applications import Starlette

from executor_client.signing import JwtSigner, SigningMisconfigured
from tests.unit.signing.parties import ALGORITHMS, HEADER, ISSUER, JWKS_URL, key, pem, public_pem, signed, signer

FIRST, SECOND = pem(key()), pem(key("RS256"))
PARAMETERS = "-----BEGIN EC PARAMETERS-----\nBggqhkjOPQMBBw==\n-----END EC PARAMETERS-----\n"
SHAPES = {
    "bytes": str.encode,
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "BOM in text": lambda text: f"\ufeff{text}\n\n",
    "UTF-16": lambda text: text.encode("utf-16"),
    "no last newline": str.strip,
    "written-out newlines": lambda text: '"' + text.replace("\n", "\\n") + '"',
    "one line": lambda text: text.replace("\n", " "),
    "indented": lambda text: textwrap.indent(text, "    "),
    "joined without a newline": lambda text: text.replace("-\n-", "--"),
    "with a comment": lambda text: f"# made in spring\n{text}",
    "older formats": lambda _: PARAMETERS + "".join(pem(key(a), "TraditionalOpenSSL") for a in ("ES256", "RS256")),
    "repeated": lambda text: text * 2,
}
FAULTS = {
    "empty": (" \n", "is empty"),
    "unset": (None, "not NoneType"),
    "a Path": (Path("key.pem"), "must be PEM text"),
    "a path": ("/run/secrets/key.pem", "not a path"),
    "base64": (base64.b64encode(FIRST.encode()), "is not PEM"),
    "binary": (b"\x30\x82\xff\xfe", "is not PEM"),
    "no end": (FIRST[:-30] + SECOND, "cut short"),
    "no beginning": (FIRST[30:] + SECOND, "cut short"),
    "damaged": (FIRST + SECOND[:100] + SECOND[165:], "key 2 is damaged"),
    "not base64": (FIRST[:40] + "é" + FIRST[41:], "key 1 is damaged"),
    "public": (public_pem(key()), "is a public key"),
    "encrypted": (pem(key(), password=b"x"), "is encrypted"),
    "encrypted the old way": (pem(key(), "TraditionalOpenSSL", b"x"), "is encrypted"),
    "OpenSSH": (pem(key("EdDSA"), "OpenSSH"), "OpenSSH's format"),
    "weak": (FIRST + pem(rsa.generate_private_key(65537, 1024)), "key 2 is too weak"),
    "another curve": (pem(ec.generate_private_key(ec.SECP224R1())), "unsupported kind"),
    "not for signing": (pem(x25519.X25519PrivateKey.generate()), "unsupported kind"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_keys(shape):
    clean = JwtSigner(FIRST, SECOND, issuer=ISSUER)
    assert [jwk["alg"] for jwk in clean.jwks["keys"]] == ["ES256", "RS256"]
    assert JwtSigner(SHAPES[shape](FIRST + SECOND), issuer=ISSUER).jwks == clean.jwks


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_key_is_named_and_not_quoted(fault):
    text, reason = FAULTS[fault]
    with pytest.raises(SigningMisconfigured, match=reason) as raised:
        JwtSigner(text, issuer=ISSUER)
    shown = "".join(traceback.format_exception(raised.value))
    assert [line for line in str(text).splitlines() if len(line) > 12 and line in shown] == []


def test_a_signer_needs_a_key_and_an_issuer():
    with pytest.raises(SigningMisconfigured, match="at least one"):
        JwtSigner(issuer=ISSUER)
    with pytest.raises(SigningMisconfigured, match="issuer"):
        JwtSigner(FIRST, issuer="")


def test_the_key_id_is_the_thumbprint_of_rfc_8037():
    seed = base64.urlsafe_b64decode("nWGxne_9WmC6hEr0kuwsxERJxWl7MmkZcDusAxyuf2A=")  # its appendix A
    [jwk] = signer(ed25519.Ed25519PrivateKey.from_private_bytes(seed)).jwks["keys"]
    assert jwk["kid"] == "kPrK_qmxVWaYVA9wwBF6Iuo3vVzz7TxHCTwXBygrS4k"


def test_the_first_key_signs_and_only_public_halves_are_published():
    agent = signer(*map(key, ALGORITHMS))
    published = agent.jwks["keys"]
    assert [jwk["alg"] for jwk in published] == list(ALGORITHMS)
    assert {name for jwk in published for name in jwk} == {"kty", "kid", "alg", "use", "n", "e", "crv", "x", "y"}
    assert jwt.get_unverified_header(signed(agent)[HEADER])["kid"] == published[0]["kid"]


async def test_one_line_serves_the_jwks():
    agent, app = signer(), Starlette()
    app.add_route("/.well-known/jwks.json", agent.jwks_app)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
        got, head, posted = [await http.request(method, JWKS_URL) for method in ("GET", "HEAD", "POST")]
    assert (got.json(), got.headers["cache-control"]) == (agent.jwks, "max-age=300")
    assert (head.status_code, head.headers, posted.status_code) == (200, got.headers, 405)
