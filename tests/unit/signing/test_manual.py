"""The examples of docs/signatures.md, and an install without the extra."""

import subprocess
import sys

import httpx
from a2a.server.tasks import InMemoryTaskStore
from starlette.applications import Starlette
from starlette.routing import Route

from executor_client.signing import published_keys
from tests.lab import REPOSITORY
from tests.lab.manual import block
from tests.unit.signing.parties import BODY, URL, key, pem, signed


def run(source, **names):
    exec(source, names)
    return names


async def test_the_receiver_takes_what_the_agent_signs(monkeypatch):
    for_the_agent, for_the_receiver = (
        block(f"docs/signatures.md#for-the-{side}s-author", "python") for side in ("agent", "receiver")
    )
    monkeypatch.setenv("SIGNING_KEYS", pem(key()))
    agent, applied = run(for_the_agent, task_store=InMemoryTaskStore(), app=Starlette()), []

    async def apply(task_id, body):
        applied.append((task_id, body))

    receiver = run(for_the_receiver, apply=apply)
    app = Starlette(routes=[Route("/a2a", receiver["notify"], methods=["POST"])])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
        to_the_agent = httpx.AsyncClient(transport=httpx.ASGITransport(agent["app"]))
        monkeypatch.setattr(published_keys.httpx, "AsyncClient", lambda: to_the_agent)
        first, retry = signed(agent["signer"]), signed(agent["signer"])
        replies = [await http.post(URL, content=BODY, headers=headers) for headers in (first, first, retry, {})]
    assert ([reply.status_code for reply in replies], applied) == ([204, 425, 204, 401], [("task", BODY)])


def test_the_example_agent_needs_the_extra_only_to_sign():
    script = """
import os, runpy, sys
sys.modules["jwt"] = None
print(runpy.run_path("examples/agent/agent.py")["signer"])
os.environ["SIGNING_KEYS"] = "any"
runpy.run_path("examples/agent/agent.py")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY, capture_output=True, text=True)
    assert done.stdout == "None\n"
    assert done.stderr.endswith("pip install '.[signing]'\n")
