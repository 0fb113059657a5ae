"""examples/agent, as a process of its own."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx

from tests.integration.client.lab import DNS, PRIVATE, URL, until
from tests.lab.network import machine, within
from tests.lab.receiver import no_content
from tests.unit.client.workload import Receiver

AGENT = Path(__file__).parents[3] / "examples/agent/agent.py"


async def send(http, address, url):
    params = {
        "message": {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "hello"}]},
        "configuration": {"taskPushNotificationConfig": {"url": url}},
    }
    call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}
    return (await http.post(f"http://{address}:8080/", json=call, headers={"A2A-Version": "1.0"})).json()


async def test_the_agent_serves_both_families_and_drains_on_sigterm(lab, tmp_path):
    released = asyncio.Event()

    async def held(request, writer):
        await released.wait()
        await no_content(request, writer)

    lab.receiver.reply = held
    (policy := tmp_path / "policy.yaml").write_text(f"resolver: [{DNS}]")
    env = os.environ | {"NETPOLICY_FILE": str(policy)}
    with machine("client-agent") as (ipv4, ipv6), (log := tmp_path / "log").open("w") as output:
        agent = within("client-agent", lambda: subprocess.Popen([sys.executable, AGENT], env=env, stderr=output))
        try:
            await until(lambda: "startup complete" in log.read_text() or agent.poll() is not None)
            async with httpx.AsyncClient(timeout=30) as http:
                card = await http.get(f"http://[{ipv6}]:8080/.well-known/agent-card.json")
                refused = await send(http, ipv4, f"https://{PRIVATE}/")
                accepted = await send(http, ipv4, URL)
            agent.send_signal(signal.SIGTERM)
            await until(lambda: "Waiting for application shutdown" in log.read_text())
            released.set()
            await until(lambda: agent.poll() is not None)
        finally:
            agent.kill()
            agent.wait()

    assert card.json()["capabilities"]["pushNotifications"]
    assert refused["error"]["code"] == -32602
    assert "(private)" in refused["error"]["message"]
    assert accepted["result"]["task"]["artifacts"][0]["parts"] == [{"text": "HELLO"}]
    receiver = Receiver()
    for request in lab.receiver.requests:  # which is behind or not, as the machine's speed has it
        receiver.apply(json.loads(request.body))
    assert (receiver.states[-1], receiver.task.artifacts[0].parts[0].text) == ("COMPLETED", "HELLO")
    assert "Traceback" not in log.read_text()
