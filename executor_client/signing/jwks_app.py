"""Serves a JWKS as a plain ASGI application, which any ASGI framework can route to."""

import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

CACHE_SECONDS = 300


class JwksApp:
    """An object, because Starlette takes a function or a method for a handler of its own Request."""

    def __init__(self, jwks: Mapping[str, Any]) -> None:
        self._body = json.dumps(jwks).encode()

    async def __call__(
        self, scope: Mapping[str, Any], receive: object, send: Callable[[dict[str, Any]], Awaitable[None]]
    ) -> None:
        if scope["method"] in ("GET", "HEAD"):
            status, body = 200, self._body
            headers = [(b"content-type", b"application/json"), (b"cache-control", b"max-age=%d" % CACHE_SECONDS)]
        else:
            status, body, headers = 405, b"", [(b"allow", b"GET, HEAD")]
        headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": b"" if scope["method"] == "HEAD" else body})
