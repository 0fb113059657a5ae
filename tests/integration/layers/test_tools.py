"""A real Jupyter kernel and debugpy, behind the firewall."""

import socket
import subprocess

import pytest

from netpolicy import Policy
from netpolicy.render.layers.nftables import executor_rules
from netpolicy.verify.prober import connect
from tests.lab import frameworks
from tests.lab.cache import run
from tests.lab.network import machine, within

EVERY_PORT = {"host": "localhost", "address": "127.0.0.1", "port": "1024-65535", "reason": "Tools"}
JUPYTER = """from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel(startup_timeout=float(input()))
client.execute_interactive("print(6 * 7)")
manager.shutdown_kernel(now=True)"""
DEBUGPY = """import debugpy, json, socket
request = json.dumps({"seq": 1, "type": "request", "command": "initialize", "arguments": {"adapterID": "test"}})
editor = socket.create_connection(debugpy.listen(("127.0.0.1", 0)))
editor.sendall(f"Content-Length: {len(request)}\\r\\n\\r\\n{request}".encode())
print(next(42 for chunk in iter(lambda: editor.recv(65536), b"") if b'"success": true' in chunk))"""


@pytest.fixture
def guarded(world):
    def load(*exceptions):
        within("agent", lambda: run("nft", "--file", "-", input=executor_rules(Policy(exceptions=exceptions))))

    with machine("agent"):
        yield load


def answer(script, seconds, tmp_path):
    command = ["timeout", str(seconds + 1), frameworks.python("tools"), "-c", script]
    options = {"input": str(seconds), "stdout": subprocess.PIPE, "text": True, "env": {"HOME": str(tmp_path)}}
    return within("agent", lambda: subprocess.run(command, **options)).stdout.strip()


@pytest.mark.parametrize("script", [JUPYTER, DEBUGPY], ids=["jupyter", "debugpy"])
def test_one_exception_is_enough(guarded, script, tmp_path):
    guarded(EVERY_PORT)
    assert answer(script, 60, tmp_path) == "42"
    guarded()
    assert answer(script, 3, tmp_path) == ""


def test_the_range_opens_both_loopbacks_and_nothing_else(guarded):
    def reached(address, port):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.create_server((address, port), family=family):
            return connect(address, port) == "open"

    tries = [("127.0.0.1", 1024), ("::1", 65535), ("127.0.0.1", 443), ("::1", 53), ("127.0.0.2", 8080)]
    assert all(within("agent", reached, *each) for each in tries)
    guarded(EVERY_PORT)
    assert [within("agent", reached, *each) for each in tries] == [True, True, False, False, False]
