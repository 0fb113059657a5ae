"""The JavaScript of docs/signatures.md verifies real callbacks with `jose`, knowing only where the JWKS is."""

import asyncio
import json
import os

from netpolicy import Policy
from tests.integration.client.conftest import lab as lab
from tests.integration.client.lab import DNS, HOOKS, Client
from tests.lab import authority, javascript
from tests.lab.manual import blocks
from tests.lab.receiver import Receiver
from tests.unit.signing.parties import ALGORITHMS, key, signer

AGENT, URL = "45.33.14.3", f"https://{HOOKS}/a2a?tenant=alice"
DRIVER = """
import { readFileSync } from "node:fs";
import { calculateJwkThumbprint } from "jose";
const verdicts = [];
for (const { headers, body } of JSON.parse(readFileSync(0, "utf8"))) {
  verdicts.push(await verify(headers, Buffer.from(body)).catch((error) => error.code ?? error.message));
}
const thumbprints = await Promise.all(jwks.jwks().keys.map((key) => calculateJwkThumbprint(key)));
console.log(JSON.stringify({ verdicts, thumbprints }));
"""


async def test_jose_verifies_from_the_jwks_alone(lab):
    issuer, body = f"https://{AGENT}/", '{"text":"café 😀"}'
    for algorithm, url in [*((each, URL) for each in ALGORITHMS), ("ES256", URL.replace("alice", "bob"))]:
        async with Client(policy=Policy(resolver=[DNS]), signer=signer(key(algorithm), issuer=issuer)) as client:
            await client.register(url)
            assert await client.deliver(body.encode()) == ("delivered", 1)
    *honest, for_bob = [{"headers": dict(each.headers), "body": each.body.decode()} for each in lab.receiver.requests]
    signed_part = honest[1]["headers"]["x-a2a-callback-jwt"].rpartition(".")[0]
    signature = for_bob["headers"]["x-a2a-callback-jwt"].rpartition(".")[2]
    forged = {"headers": {"x-a2a-callback-jwt": f"{signed_part}.{signature}"}, "body": body}
    requests = [*honest, for_bob, honest[0] | {"body": "{}"}, forged]

    jwks = signer(*map(key, ALGORITHMS)).jwks

    async def publish(request, writer):
        document = json.dumps(jwks).encode()
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(document), document))

    agent = Receiver(AGENT)
    agent.reply = publish
    [module] = blocks("docs/signatures.md#other-receivers", "js")
    module = module.replace("https://agent.example.com/", issuer).replace("https://hooks.example.com/a2a", URL)
    env = os.environ | {"NODE_EXTRA_CA_CERTS": str(authority.certificate())}
    async with agent.serving(AGENT):
        printed = await asyncio.to_thread(javascript.node, module + DRIVER, input=json.dumps(requests), env=env)

    *accepted, elsewhere, changed, forgery = json.loads(printed)["verdicts"]
    assert [(claims["taskId"], claims["deliveryId"], claims["sequence"]) for claims in accepted] == [
        ("task", request["headers"]["x-a2a-delivery-id"], 1) for request in honest
    ]
    assert (elsewhere, changed, forgery) == ("another URL", "another body", "ERR_JWS_SIGNATURE_VERIFICATION_FAILED")
    assert json.loads(printed)["thumbprints"] == [jwk["kid"] for jwk in jwks["keys"]]
