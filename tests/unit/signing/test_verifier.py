"""What a verifier takes and refuses, and what it remembers."""

import asyncio
import hmac
import json
import time
from itertools import pairwise
from types import SimpleNamespace

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from jwt.utils import base64url_encode

from executor_client import Outcome
from executor_client.core.outcome import outcome_of
from executor_client.signing import Delivery, JwtSigner, Rejected, SigningMisconfigured, Verifier, history, jwt_signer
from tests.unit.signing.parties import (
    ALGORITHMS,
    BODY,
    HEADER,
    ISSUER,
    JWKS_URL,
    URL,
    Receiving,
    key,
    pem,
    public_pem,
    signed,
    signer,
)

OLD, NEW = key(), key("ES256", "new")
OUTAGES = {
    "ConnectError": httpx.ConnectError(JWKS_URL),
    "answered 500": httpx.Response(500),
    "answered 302": httpx.Response(302, headers={"Location": "https://elsewhere.example/"}),
    "not JSON": httpx.Response(200, text="<html>"),
    'list of "keys"': {"keys": None},
    "exceeds": {"keys": [], "padding": "x" * 300_000},
}


async def refusal(receiver, headers, reason, *arguments, **options):
    """Whether the agent would try again."""
    with pytest.raises(Rejected, match=reason) as raised:
        await receiver.take(headers, *arguments, **options)
    return {Outcome.RECEIVER_UNAVAILABLE: "retried", Outcome.RECEIVER_REFUSED: "final"}[outcome_of(raised.value.status)]


def claims_of(headers):
    return jwt.decode(headers[HEADER], options={"verify_signature": False})


@pytest.fixture
def agent_clock(monkeypatch):
    """Sets how many seconds the agent's clock is ahead."""
    return lambda ahead: monkeypatch.setattr(jwt_signer, "time", SimpleNamespace(time=lambda: time.time() + ahead))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
async def test_each_algorithm_verifies(algorithm):
    agent = signer(key(algorithm))
    assert await Receiving(agent).take(signed(agent), task_id="task") == Delivery("delivery", "task", 1, False)


async def test_a_token_is_bound_to_its_request_and_a_refusal_does_not_spend_it():
    receiver, headers = Receiving(), signed()
    outcomes = {
        await refusal(receiver, headers, "another body", BODY + b" "),
        await refusal(receiver, headers, "another task", task_id="other"),
        await refusal(receiver, headers | {"X-A2A-Delivery-Id": "other"}, "another delivery"),
        await refusal(receiver, headers | {"X-A2A-Sequence": "2"}, "another delivery"),
        await refusal(receiver, headers | {HEADER.lower(): headers[HEADER]}, f"one {HEADER}"),
        await refusal(receiver, {}, f"one {HEADER}"),
        await refusal(receiver, signed(signer(issuer="https://staging.example.com/")), "another issuer"),
    }
    assert outcomes == {"final"}
    assert not (await receiver.take(httpx.Headers(headers))).is_duplicate


@pytest.mark.parametrize("theirs", ["https://evil.example/a2a", f"{URL}/bob", f"{URL}?tenant=bob", f"{URL}/"])
async def test_one_receiver_cannot_replay_at_another(theirs):
    headers = signed(url=theirs)
    assert await refusal(Receiving(), headers | {"Host": httpx.URL(theirs).host}, "another URL") == "final"
    assert await Receiving(url=theirs).take(headers)


async def test_one_verifier_serves_the_tenants_of_a_host():
    receiver, headers = Receiving(), signed(url=f"{URL}/alice?key=a%2Fb")
    await refusal(receiver, headers, "another URL", target="/a2a/bob?key=a%2Fb")
    await refusal(receiver, headers, "must be a path", target="/a b")
    await refusal(receiver, signed(url="https://hooks.example.com.evil.example/"), "a path", target=".evil.example/")
    assert await receiver.take(headers, target="/a2a/alice?key=a%2Fb")


async def test_a_url_may_be_spelt_as_it_was_registered_or_as_it_arrives():
    registered = "HTTPS://Bücher.example.:443?q={é}"
    for url in (registered, "https://xn--bcher-kva.example/?q=%7B%C3%A9%7D"):
        assert await Receiving(url=url).take(signed(url=registered))


@pytest.mark.parametrize(("ahead", "reason"), [(-90, None), (110, None), (-125, "expired"), (200, "in the future")])
async def test_clocks_may_differ_by_two_minutes(agent_clock, ahead, reason):
    agent_clock(ahead)
    if reason:
        assert await refusal(Receiving(), signed(), reason) == "final"
    else:
        assert await Receiving().take(signed())


async def test_forged_tokens_are_refused():
    agent = signer(key("RS256"))
    receiver, headers, named = Receiving(agent), signed(agent), {"kid": agent.jwks["keys"][0]["kid"]}
    claims = claims_of(headers)
    parts = b".".join(base64url_encode(json.dumps(part).encode()) for part in (named | {"alg": "HS256"}, claims))
    keyed_by_the_public_key = hmac.digest(public_pem(key("RS256")).encode(), parts, "sha256")
    own_key = {"jwk": signer(key("RS256", "other")).jwks["keys"][0], "jku": "https://evil.example/"}
    incomplete = [{name: claims[name] for name in claims if name != missing} for missing in claims]
    forgeries = [
        ((parts + b"." + base64url_encode(keyed_by_the_public_key)).decode(), "algorithm"),
        (jwt.encode(claims, None, "none", named), "algorithm"),
        (jwt.encode(claims, key("RS256"), "PS256", named), "algorithm"),
        (jwt.encode(claims, key("RS256", "other"), "RS256", named | own_key), "signature is wrong"),
        (jwt.encode(claims, key("RS256"), "RS256"), "names no key"),
        *((jwt.encode(some, key("RS256"), "RS256", named), "lacks") for some in incomplete),
        *((text, "malformed") for text in ("", "a.b.c", "\udcff", "e30." * 5000)),
        (base64url_encode(b"[" * 9000).decode() + ".e30.", "malformed|names no key"),
    ]
    assert {await refusal(receiver, headers | {HEADER: token}, reason) for token, reason in forgeries} == {"final"}
    assert await receiver.take(headers)


async def test_a_replay_is_refused_and_a_retry_is_a_duplicate():
    receiver, headers = Receiving(), signed()
    assert not (await receiver.take(headers)).is_duplicate
    assert await refusal(receiver, headers, "used before") == "retried"
    assert (await receiver.take(signed())).is_duplicate
    assert not (await receiver.take(signed(delivery_id="next"))).is_duplicate


@pytest.mark.parametrize("error", [RuntimeError, asyncio.CancelledError])
async def test_a_retry_is_handled_when_the_first_handling_failed(error):
    receiver, headers = Receiving(), signed()
    with pytest.raises(error):
        async with receiver.receive(headers, BODY):
            assert await refusal(receiver, signed(), "still being handled") == "retried"
            raise error
    await refusal(receiver, headers, "used before")
    assert not (await receiver.take(signed())).is_duplicate


async def test_full_memory_lets_no_replay_through_and_refuses_no_new_token(monkeypatch, agent_clock):
    monkeypatch.setattr(history, "CAPACITY", 3)
    receiver, taken = Receiving(), []
    for number in range(10):
        agent_clock(number)
        taken.append(signed(delivery_id=str(number)))
        await receiver.take(taken[-1])
    for number, headers in enumerate(taken):
        await refusal(receiver, headers, "too old" if number < 7 else "used before")
    assert {len(kept) for kept in vars(receiver._history).values() if hasattr(kept, "__len__")} == {0, 3}


async def test_a_rotation_in_three_steps_leaves_no_gap(clock):
    steps = [signer(OLD), signer(OLD, NEW), signer(NEW, OLD), signer(NEW)]
    receiver = Receiving(steps[0])
    for before, after in pairwise(steps):
        for serving in (before, after):  # replicas of both kinds run during a rollout
            receiver.published = serving.jwks
            for _ in range(4):
                assert [await receiver.take(signed(signing)) for signing in (before, after)]
                await asyncio.sleep(100)
    await refusal(receiver, signed(steps[0]), "not in the JWKS")


async def test_a_key_that_was_not_announced_is_taken_on_the_retry(clock):
    receiver, rotated = Receiving(), signer(NEW)
    await receiver.take(signed())
    receiver.published = rotated.jwks
    with pytest.raises(Rejected) as raised:
        await receiver.take(signed(rotated))
    await asyncio.sleep(int(raised.value.headers["Retry-After"]))
    assert (raised.value.status, (await receiver.take(signed(rotated))).id) == (503, "delivery")


@pytest.mark.parametrize("is_down", [False, True])
async def test_unknown_keys_fetch_at_a_bounded_rate(clock, is_down):
    receiver, headers = Receiving(), signed(signer(NEW))
    receiver.published = httpx.Response(500) if is_down else receiver.published
    for _ in range(20):
        assert set(await asyncio.gather(*(refusal(receiver, headers, "JWKS") for _ in range(10)))) == {"retried"}
        await asyncio.sleep(1)
    assert receiver.fetches == 4


@pytest.mark.parametrize("cause", OUTAGES)
async def test_known_keys_outlast_an_outage_for_an_hour(clock, caplog, cause):
    receiver = Receiving()
    await receiver.take(signed())
    receiver.published = OUTAGES[cause]
    await asyncio.sleep(3000)
    assert await receiver.take(signed())
    assert (cause in caplog.text, "example" in caplog.text) == (True, False)
    await asyncio.sleep(700)
    assert await refusal(receiver, signed(), "cannot be fetched") == "retried"
    receiver.published = signer().jwks
    await asyncio.sleep(5)
    assert await receiver.take(signed())


async def test_a_fetch_that_hangs_is_cut_off_and_holds_up_no_known_key(clock):
    receiver = Receiving()
    await receiver.take(signed())
    receiver.seconds = 1000
    await asyncio.sleep(400)
    stranger = asyncio.create_task(refusal(receiver, signed(signer(NEW)), "cannot be fetched"))
    await asyncio.sleep(1)
    await receiver.take(signed())
    assert (clock(), await stranger, clock()) == (401, "retried", 405)


async def test_unfit_keys_in_a_jwks_verify_nothing_and_spoil_no_other():
    weak, secret = rsa.generate_private_key(65537, 1024), b"s" * 32
    [good] = signer().jwks["keys"]
    unfit = [
        jwt.algorithms.RSAAlgorithm.to_jwk(weak.public_key(), as_dict=True) | {"kid": "weak"},
        jwt.algorithms.ECAlgorithm.to_jwk(OLD, as_dict=True) | {"kid": "private"},
        jwt.algorithms.HMACAlgorithm.to_jwk(secret, as_dict=True) | {"kid": "secret"},
        good | {"kid": "encryption", "use": "enc"},
        good | {"kid": "none", "alg": "none"},
        good | {"kid": "damaged", "x": 5},
    ]
    receiver, headers = Receiving(), signed()
    receiver.published = {"keys": [None, "key", {}, {"kty": "new"}, good | {"kid": []}, *unfit, good]}
    for jwk in unfit:
        token = jwt.encode(claims_of(headers), secret, "HS256", {"kid": jwk["kid"]})
        await refusal(receiver, headers | {HEADER: token}, "not in the JWKS")
    assert await receiver.take(headers)


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        ({"jwks_url": "http://agent.example.com/jwks"}, "must start with https"),
        ({"jwks_url": "agent.example.com"}, "must start with https"),
        ({"jwks_url": f"{JWKS_URL}\n"}, "one line"),
        ({"issuer": ""}, "issuer"),
        ({"url": "http://hooks.example.com/"}, "must use https"),
    ],
)
def test_bad_settings_are_named(wrong, reason):
    settings = {"jwks_url": "http://localhost:8080/jwks", "issuer": ISSUER, "url": URL}
    assert Verifier(**settings)
    with pytest.raises(SigningMisconfigured, match=reason):
        Verifier(**settings | wrong)


async def test_a_parsed_body_is_the_programmers_error():
    with pytest.raises(TypeError, match="bytes that arrived, not dict"):
        await Receiving().take(signed(), json.loads(BODY))


@pytest.mark.parametrize("audience", ["hooks.example.com", lambda url: httpx.URL(url).host], ids=["text", "function"])
async def test_an_audience_suits_both_pyjwt_and_the_verifier(audience):
    def decoded(by):
        return jwt.decode(signed(by)[HEADER], key().public_key(), ["ES256"], audience="hooks.example.com")

    agent = JwtSigner(pem(key()), issuer=ISSUER, audience=audience)
    assert decoded(agent)["aud"] == "hooks.example.com"
    assert (await Receiving(agent).take(signed(agent))).id == "delivery"
    with pytest.raises(jwt.MissingRequiredClaimError):
        decoded(signer())


async def test_an_issuer_that_ends_in_a_newline_is_trimmed():
    agent = signer(issuer=f"{ISSUER}\n")
    assert jwt.decode(signed(agent)[HEADER], key().public_key(), ["ES256"], issuer=ISSUER)["iss"] == ISSUER
    assert (await Receiving(agent).take(signed(agent))).id == "delivery"
