"""examples/agent and examples/receiver, as processes of their own that speak TLS to each other."""

import asyncio
import os
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import httpx

from tests.integration.client.lab import until
from tests.lab import REPOSITORY, authority
from tests.lab.nameserver import Nameserver
from tests.lab.network import own
from tests.unit.signing.parties import key, pem, signed, signer

DNS, RECEIVER, AGENT = "45.33.14.53", "45.33.14.1", "45.33.14.2"
AGENT_URL, CALLBACK_URL = f"https://{AGENT}/", "https://hooks.signing.example/a2a/alice?key=s3cret"
TOKEN = "t" * 32
TOKEN_HEADER = {"X-A2A-Notification-Token": TOKEN}
OLD, NEW = key("RS256"), key("ES256")


@asynccontextmanager
async def serving(example, address, log, *options, **env):
    env = os.environ | {"PYTHONPATH": str(REPOSITORY), "SSL_CERT_FILE": str(authority.certificate())} | env
    command = [sys.executable, "-m", "uvicorn", f"{example}:app", "--app-dir", REPOSITORY / "examples" / example]
    with log.open("w") as output:
        process = await asyncio.create_subprocess_exec(
            *command, "--host", address, "--port", "443", *options, env=env, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        await until(lambda: "Uvicorn running" in log.read_text() or process.returncode is not None)
        assert process.returncode is None, log.read_text()
        yield
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def test_tasks_arrive_whole_across_a_rotation(tmp_path):
    own(RECEIVER, AGENT)
    (policy := tmp_path / "policy.yaml").write_text(f"resolver: [{DNS}]")
    authority.issue("hooks.signing.example", RECEIVER, AGENT).private_key_and_cert_chain_pem.write_to_path(
        certificate := tmp_path / "tls.pem"
    )
    tls, log = ("--ssl-certfile", certificate), tmp_path / "receiver.log"
    trust = ssl.create_default_context(cafile=authority.certificate())
    http = httpx.AsyncClient(verify=trust, timeout=30, limits=httpx.Limits(max_keepalive_connections=0))

    def agent(*keys):
        env = {"SIGNING_KEYS": "".join(map(pem, keys)), "NETPOLICY_FILE": str(policy), "AGENT_URL": AGENT_URL}
        return serving("agent", AGENT, tmp_path / "agent.log", *tls, **env)

    async def shouted(text):
        """What the receiver has made of a new task, once it has ended there."""
        message = {"messageId": text, "role": "ROLE_USER", "parts": [{"text": text}]}
        configuration = {"taskPushNotificationConfig": {"url": CALLBACK_URL, "token": TOKEN}}
        params = {"message": message, "configuration": configuration}
        call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}
        task = (await http.post(AGENT_URL, json=call, headers={"A2A-Version": "1.0"})).json()["result"]["task"]
        async with asyncio.timeout(60):
            while True:
                reply = await http.get(f"https://{RECEIVER}/tasks/{task['id']}", headers=TOKEN_HEADER)
                if "TASK_STATE_COMPLETED" in reply.text:
                    assert reply.json()["artifacts"] == task["artifacts"]
                    return task["artifacts"][0]["parts"][0]["text"]
                await asyncio.sleep(0.05)

    async def post(by, url=CALLBACK_URL, token=TOKEN_HEADER, times=1):
        headers = signed(signer(by, issuer=AGENT_URL), url, body=b"{}") | token
        where = f"https://{RECEIVER}/a2a/alice?key=s3cret"
        return [(await http.post(where, content=b"{}", headers=headers)).status_code for _ in range(times)]

    settings = {"AGENT_URL": AGENT_URL, "CALLBACK_URL": CALLBACK_URL, "CALLBACK_TOKEN": TOKEN}
    names = Nameserver({"hooks.signing.example": [RECEIVER]})
    async with http, names.serving(DNS), serving("receiver", RECEIVER, log, *tls, **settings):
        async with agent(OLD, NEW):
            assert await shouted("before") == "BEFORE"
        async with agent(NEW, OLD):
            assert await shouted("après") == "APRÈS"
            assert "rejected" not in log.read_text()
            assert await post(OLD, times=2) == [204, 425]
        async with agent(key("EdDSA")):  # as after a leak: the key was never announced
            assert await shouted("at once") == "AT ONCE"
            assert await post(OLD) == [503]
            assert await post(key("EdDSA"), CALLBACK_URL.replace("alice", "bob")) == [401]
            assert await post(key("EdDSA"), token={}) == [401]
            assert await post(key("EdDSA")) == [204]
    assert "Traceback" not in log.read_text()
