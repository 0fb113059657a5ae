"""The way to an internal receiver: a public relay that authenticates the sender and has one fixed destination.

Run it outside the guarded namespace, behind a public name and certificate:

    RELAY_TOKEN=... RELAY_TARGET=https://orders.internal/a2a uvicorn relay:app

Register https://<public name>/a2a as the callback, with the scheme Bearer and RELAY_TOKEN as its credentials.
"""

import hmac
import os

import httpx
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

TOKEN, TARGET = os.environ["RELAY_TOKEN"], os.environ["RELAY_TARGET"]
MAX_BYTES = 1024 * 1024
PASSED_ON = ("content-type", "x-a2a-delivery-id", "x-a2a-sequence", "x-a2a-notification-token", "x-a2a-callback-jwt")

if len(TOKEN) < 32:
    raise SystemExit("RELAY_TOKEN must have at least 32 characters")
inside = httpx.AsyncClient(timeout=10)


async def relay(request: Request) -> Response:
    """Nothing in the request chooses where it goes, and nothing of the inner reply but success comes back."""
    if not hmac.compare_digest(request.headers.get("authorization", "").encode(), f"Bearer {TOKEN}".encode()):
        return Response(status_code=401)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BYTES:
            return Response(status_code=413)
    headers = {name: request.headers[name] for name in PASSED_ON if name in request.headers}
    try:
        async with inside.stream("POST", TARGET, content=bytes(body), headers=headers) as reply:
            return Response(status_code=204 if reply.is_success else 502)
    except httpx.HTTPError:
        return Response(status_code=502)


app = Starlette(routes=[Route("/a2a", relay, methods=["POST"])])
