"""An `httpx.AsyncClient` for a sender that takes nothing else.

httpx builds each request and runs its auth flows and event hooks. Its transport is ours, which judges the URL, waits
for a slot and makes one attempt on the pinned transport. What comes back is a status and `Retry-After`, so httpx finds
no cookie to keep, no redirect to follow and no body to decode. A framework seldom enters or closes the client that it
is given, so nothing here depends on either: the policy's file is read when a request needs it.

Invariants: the URL alone says where a request goes; no header, extension, argument or variable does. Each answer,
failure and refusal is reported once. No error's text holds any part of a URL or a header, nor does one chained to it.
"""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta
from enum import StrEnum
from typing import Any, TypeVar

import httpx

from executor_client import current_policy
from executor_client.core.attempt import PinnedTransport, Reply
from executor_client.core.deadline import Deadline
from executor_client.core.headers import added_headers
from executor_client.core.limits import Limits
from executor_client.core.outcome import AttemptFailed, Outcome, outcome_of
from executor_client.core.report import Hook, Report, Reporter
from executor_client.core.shares import Shares
from executor_client.core.transport.network import Internet, Network
from netpolicy.core.category import Category
from netpolicy.core.policy import Policy
from netpolicy.core.verdict import CallbackRejected, check_url, parse_url

_Error = TypeVar("_Error", bound=httpx.HTTPError)

# A denial is a plain RequestError, so that a sender which retries each TransportError leaves it alone.
_FAILURES: dict[Outcome, tuple[type[httpx.RequestError], str]] = {
    Outcome.DNS_FAILED: (httpx.ConnectError, "the host does not resolve"),
    Outcome.CONNECT_FAILED: (httpx.ConnectError, "the receiver or the egress path cannot be reached"),
    Outcome.TLS_FAILED: (httpx.ConnectError, "the TLS handshake failed"),
    Outcome.TIMEOUT: (httpx.TimeoutException, "the request took too long"),
    Outcome.BAD_RESPONSE: (httpx.RemoteProtocolError, "the receiver gave no usable answer"),
    Outcome.EGRESS_DENIED: (httpx.RequestError, "the resolver, gateway or proxy refused the destination"),
}


class _Refusal(StrEnum):
    """What only this client can be asked for."""

    METHOD = "method"


class GuardedHttpClient(httpx.AsyncClient):
    """Sends POSTs to public HTTPS destinations. Make one for the process, and use it on one asyncio event loop."""

    def __init__(
        self,
        *,
        policy: Policy | None = None,
        limits: Limits | None = None,
        on_report: Hook | None = None,
        network: Network | None = None,
    ) -> None:
        """`network` takes a `testing.FakeInternet`. The policy is applied on top of it as on the real one."""
        self._guard = _Transport(policy, Limits() if limits is None else limits, Reporter(on_report), network)
        super().__init__(transport=self._guard, trust_env=False, timeout=None)
        self.headers.clear()  # httpx's own ask for a compressed body

    def build_request(self, method: str, url: httpx.URL | str, **options: Any) -> httpx.Request:
        """We read the URL first: httpx would mend some that must be refused, and quote others in its errors."""
        try:
            url, options["headers"] = _canonical_url(str(url)), _ascii_headers(options.get("headers"))
        except CallbackRejected as denial:
            raise self._guard.reported(denial, httpx.Request(method, "")) from None
        return super().build_request(method, url, **options)

    async def send(self, request: httpx.Request, *, auth: Any = httpx.USE_CLIENT_DEFAULT, **_: Any) -> httpx.Response:
        """In place of httpx's, which Sentry and ddtrace wrap to record the URL and to add their trace headers."""
        if self.is_closed:
            raise RuntimeError("this GuardedHttpClient has been closed")
        self._set_timeout(request)
        flow = self._build_request_auth(request, auth)
        return await self._send_handling_auth(request, auth=flow, follow_redirects=False, history=[])

    async def _send_single_request(self, request: httpx.Request) -> httpx.Response:
        """In place of httpx's, which calls the same transport and then logs the URL."""
        return await self._guard.handle_async_request(request)


class _Response(httpx.Response):
    def raise_for_status(self) -> httpx.Response:
        """httpx's quotes the URL."""
        if self.is_success:
            return self
        category = outcome_of(self.status_code)
        message = f"the receiver answered {self.status_code} ({category})"
        raise _with_category(httpx.HTTPStatusError(message, request=self.request, response=self), category)


class _Transport(httpx.AsyncBaseTransport):
    def __init__(self, policy: Policy | None, limits: Limits, report: Reporter, network: Network | None) -> None:
        self._policy = _PolicyOnDemand(policy)
        self._limits = limits
        self._report = report
        self._slots = Shares(limits.concurrency, max(1, limits.concurrency - 1))  # no host gets all: it may hang
        self._pinned = PinnedTransport(self._policy, limits, network or Internet(self._policy()), report)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        started = time.monotonic()
        try:
            reply = await self._attempt(request)
        except (CallbackRejected, AttemptFailed) as failure:
            raise self.reported(failure, request) from None
        self._report(Report("delivery", outcome_of(reply.status), "", "", 1, reply.status))
        headers = [] if reply.retry_after is None else [(b"Retry-After", reply.retry_after)]
        response = _Response(reply.status, headers=headers, request=request)
        response.elapsed = timedelta(seconds=time.monotonic() - started)
        return response

    async def aclose(self) -> None:
        await self._pinned.aclose()

    def reported(self, failure: CallbackRejected | AttemptFailed, request: httpx.Request) -> httpx.RequestError:
        """Report the failure, and give the error that a user of httpx expects for it."""
        if isinstance(failure, CallbackRejected):
            category, kind, reason = failure.category, httpx.RequestError, failure.reason
        else:
            category, (kind, reason) = failure.outcome, _FAILURES[failure.outcome]
        self._report(Report("delivery", category, "", "", 1))
        return _with_category(kind(f"{reason} ({category})", request=request), category)

    async def _attempt(self, request: httpx.Request) -> Reply:
        if request.method != "POST":
            raise CallbackRejected(_Refusal.METHOD, "this client sends callbacks, which are POSTs, and nothing else")
        text, timeouts = str(request.url), request.extensions.get("timeout", {})
        host = parse_url(text).host
        names = (name.decode(request.headers.encoding) for name, _ in request.headers.raw)
        headers = added_headers({name: request.headers[name] for name in names})
        with suppress(TimeoutError):
            async with self._slots.holding(host, timeouts.get("pool")):
                await self._policy.refresh()
                check_url(text, self._policy())  # before the body is read
                seconds = self._limits.request_seconds
                async with Deadline(min(timeouts.get("read") or seconds, seconds)):
                    return await self._pinned.post(text, headers, await self._body(request))
        raise AttemptFailed(Outcome.TIMEOUT)

    async def _body(self, request: httpx.Request) -> bytes:
        if not isinstance(request.stream, httpx.AsyncByteStream):
            raise TypeError("the body must be bytes or an async iterator, since this client is async")
        body = bytearray()
        async for chunk in request.stream:
            if len(body) + len(chunk) > self._limits.payload_bytes:
                reason = f"the body must not exceed {self._limits.payload_bytes} bytes"
                raise CallbackRejected(Outcome.PAYLOAD_TOO_LARGE, reason)
            body += chunk
        return bytes(body)


class _PolicyOnDemand(current_policy.CurrentPolicy):
    """Follows the file without a task of its own."""

    def __init__(self, fixed: Policy | None) -> None:
        super().__init__(fixed)
        self._read_at = time.monotonic()
        self._reading = asyncio.Lock()

    async def refresh(self) -> None:
        async with self._reading:
            if self._file and time.monotonic() - self._read_at >= current_policy.POLL_SECONDS:
                await asyncio.to_thread(self._reload, self._file)
                self._read_at = time.monotonic()


def _canonical_url(text: str) -> httpx.URL:
    parsed = parse_url(text)
    with suppress(httpx.InvalidURL, UnicodeError):
        if (url := httpx.URL(f"https://{parsed.authority}{parsed.target}")).host:  # which httpx decodes when asked
            return url
    raise CallbackRejected(Category.MALFORMED_URL, "httpx cannot read the URL")


def _ascii_headers(given: Any) -> httpx.Headers:
    with suppress(UnicodeError):  # which carries the whole value
        return httpx.Headers(given)
    raise CallbackRejected(Outcome.INVALID_HEADER, "a header must be printable ASCII")


def _with_category(error: _Error, category: StrEnum) -> _Error:
    vars(error)["category"] = category
    return error
