"""The example agent. Each request also asks Redis and, if there is one, the sidecar, each on a new connection."""

import asyncio
import os
import socket
import urllib.request

import uvicorn
from starlette.responses import JSONResponse

from examples.agent import agent


def ask_dependencies():
    with socket.create_connection((os.environ["REDIS_HOST"], 6379), 10) as redis:
        redis.sendall(b"INCR requests\r\n")
        assert redis.recv(64).startswith(b":")
    if sidecar := os.environ.get("SIDECAR_URL"):
        urllib.request.urlopen(sidecar, timeout=10).close()


async def app(scope, receive, send):
    if scope["type"] == "http":
        try:
            await asyncio.to_thread(ask_dependencies)
        except OSError as error:
            failure = {"error": {"message": f"{socket.gethostname()} could not reach a dependency: {error!r}"}}
            await JSONResponse(failure, 500)(scope, receive, send)
            return
    await agent.app(scope, receive, send)


uvicorn.run(app, host="0.0.0.0", port=agent.PORT, timeout_graceful_shutdown=5)
