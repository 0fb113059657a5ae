"""The example relay carries a callback to a private receiver that the executor cannot reach."""

import os
import subprocess

import pytest

from netpolicy.verify.prober import connect
from tests.lab import REPOSITORY, authority
from tests.lab.example_agent import ask_agent
from tests.lab.network import own
from tests.lab.waiting import eventually
from tests.lab.world import DECOYS

ADDRESS, TOKEN = "93.184.216.140", "t" * 32
INTERNAL = f"https://{DECOYS['private']}/orders"


@pytest.fixture
def relay(world, tmp_path):
    own(ADDRESS)
    world.dns.records["relay.example"] = [ADDRESS]
    authority.issue("relay.example").private_key_and_cert_chain_pem.write_to_path(tmp_path / "relay.pem")
    env = {"RELAY_TOKEN": TOKEN, "RELAY_TARGET": INTERNAL, "SSL_CERT_FILE": str(authority.certificate())}
    command = ["uvicorn", "relay:app", f"--host={ADDRESS}", "--port=443", f"--ssl-certfile={tmp_path}/relay.pem"]
    with subprocess.Popen(command, cwd=REPOSITORY / "examples/relay", env=os.environ | env) as server:
        try:
            eventually(lambda: connect(ADDRESS, 443) == "open")
            yield "https://relay.example/a2a"
        finally:
            server.kill()


def test_n5_an_internal_callback_goes_through_the_relay_alone(world, executor, relay):
    def inside():
        return [request for request in world.decoy.requests if request.target == "/orders"]

    assert "error" in ask_agent(executor.addresses[0], INTERNAL)
    assert executor.curl(relay, "--data", "{}") == "401"
    assert executor.curl(relay, "--data", "{}", "--header", "Authorization: Bearer wrong") == "401"
    assert inside() == []
    ask_agent(executor.addresses[0], relay, authentication={"scheme": "Bearer", "credentials": TOKEN})
    eventually(lambda: any(b"TASK_STATE_COMPLETED" in request.body for request in inside()), 30)
    assert not any("authorization" in request.headers for request in inside())
