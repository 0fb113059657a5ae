"""A receiver that verifies an agent's push notifications, and folds them into tasks that it keeps in memory.

    pip install '.[signing]' starlette uvicorn
    export AGENT_URL=https://agent.example.com/ CALLBACK_URL=https://hooks.example.com/a2a CALLBACK_TOKEN=...
    uvicorn receiver:app --host 0.0.0.0 --port 443 --ssl-certfile tls.crt --ssl-keyfile tls.key

Register CALLBACK_URL as the callback, with CALLBACK_TOKEN as its token. The signature shows that the agent sent a
request, and the token that it was you who asked for it. GET /tasks/<id> shows a task, given the same token in the
header X-A2A-Notification-Token.
"""

import hmac
import json
import logging
import os
from urllib.parse import unquote, urljoin, urlsplit

from folding import Json, fold
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from executor_client.signing import Rejected, Verifier

AGENT_URL, CALLBACK_URL, TOKEN = (os.environ[name].strip() for name in ("AGENT_URL", "CALLBACK_URL", "CALLBACK_TOKEN"))
MAX_BYTES = 10 * 1024 * 1024  # the most that the agent sends

if len(TOKEN) < 32:
    raise SystemExit("CALLBACK_TOKEN must have at least 32 characters")
verifier = Verifier(urljoin(AGENT_URL, "/.well-known/jwks.json"), issuer=AGENT_URL, url=CALLBACK_URL)
tasks: dict[str, Json] = {}


async def notify(request: Request) -> Response:
    require_token(request)
    body = await bounded_body(request)
    try:
        async with verifier.receive(request.headers, body) as delivery:
            if not delivery.is_duplicate:
                tasks[delivery.task_id] = fold(tasks.get(delivery.task_id, {}), json.loads(body))
    except Rejected as rejection:
        logging.warning("rejected a notification: %s", rejection)
        return Response(str(rejection), rejection.status, rejection.headers)
    return Response(status_code=204)


async def show(request: Request) -> Response:
    require_token(request)
    if task := tasks.get(request.path_params["id"]):
        return JSONResponse(task)
    raise HTTPException(404)


def require_token(request: Request) -> None:
    if not hmac.compare_digest(request.headers.get("X-A2A-Notification-Token", "").encode(), TOKEN.encode()):
        raise HTTPException(401, "the notification token is wrong")


async def bounded_body(request: Request) -> bytes:
    chunks, size = [], 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > MAX_BYTES:
            raise HTTPException(413)
        chunks.append(chunk)
    return b"".join(chunks)


path = unquote(urlsplit(CALLBACK_URL).path) or "/"
app = Starlette(routes=[Route(path, notify, methods=["POST"]), Route("/tasks/{id}", show)])
