"""A small door to the Kubernetes API that speaks in manifests.

Invariant: a real write is sent again only after a 429, with which the server turns it away unread.
"""

import json
import re
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import urllib3
import websocket
from kubernetes import client, stream
from kubernetes.utils.retry import Backoff, is_retry_after_response, on_retry_after_error  # type: ignore[attr-defined]

from netpolicy.cluster.kubeconfig import api_client
from netpolicy.core.errors import GuardError
from netpolicy.render.layout import API_VERSIONS, NAME, Manifest

T = TypeVar("T")

PAGE = 500
STREAM_ERRORS = (OSError, websocket.WebSocketException)  # of a channel that `Cluster.stream` gave
_JSON = "application/json"
_BACKOFF = Backoff(steps=5, duration=0.25, factor=2, jitter=0.2)
_LONGEST_PAUSE = 10  # seconds, whatever Retry-After says
_CUT_SHORT = (urllib3.exceptions.ProtocolError, ConnectionResetError, ssl.SSLEOFError)
_LOADING = threading.Lock()  # the client imports its classes on first use, which two threads must not do at once


class ClusterError(GuardError):
    """The cluster could not be reached, or said no."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(" ".join(message.split()))
        self.status = status

    @property
    def is_for_want_of_rights(self) -> bool:
        """Admission's refusals have status 403 too, and that of a stream has none."""
        return bool(re.search(r'cannot \w+ resource "', str(self)))


class Cluster:
    def __init__(self, kubeconfig: str | None = None, context: str | None = None, cluster: str | None = None) -> None:
        self._client = api_client(kubeconfig, context, cluster)

    @property
    def host(self) -> str:
        """The name or address of the API server, as the kubeconfig has it."""
        return urlsplit(str(self._client.configuration.host)).hostname or ""

    @property
    def _proxy(self) -> str:
        return str(self._client.rest_client.pool_manager.proxy or "")

    def get(self, kind: str, name: str, namespace: str | None = None) -> Manifest | None:
        return self._optional("GET", _path(kind, namespace, name))

    def counterpart(self, wanted: Manifest) -> Manifest | None:
        """The live object of this kind and name."""
        return self._optional("GET", _path_of(wanted))

    def serves(self, kind: str, version: str) -> bool:
        return any(each["kind"] == kind for each in (self._optional("GET", _root(version)) or {}).get("resources", ()))

    def list(self, kind: str, namespace: str | None = None, labels: dict[str, str] | None = None) -> Iterator[Manifest]:
        """A page at a time. Without a namespace, those of the whole cluster. A kind that is not served has none."""
        query = {"labelSelector": ",".join(f"{key}={value}" for key, value in (labels or {}).items()), "limit": PAGE}
        while page := self._optional("GET", _path(kind, namespace), query=query):
            yield from ({"kind": kind, **item} for item in page["items"] or ())
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    def endpoint_slices(self, service: str, namespace: str) -> Iterator[Manifest]:
        return self.list("EndpointSlice", namespace, {"kubernetes.io/service-name": service})

    def create(self, new: Manifest, *, dry_run: bool = False) -> Manifest:
        query = {"fieldManager": NAME, **({"dryRun": "All"} if dry_run else {})}
        path = _path(new["kind"], new["metadata"].get("namespace"), version=new.get("apiVersion"))
        return self.request("POST", path, new, query=query)

    def change(self, target: Manifest, patch: Manifest, subresource: str = "") -> None:
        """One atomic merge into the object of this kind and name. None removes a key."""
        path = _path_of(target, subresource)
        self.request("PATCH", path, patch, {"fieldManager": NAME}, "application/strategic-merge-patch+json")

    def delete(self, target: Manifest) -> None:
        self._optional("DELETE", _path_of(target), query={"gracePeriodSeconds": 1})

    def stream(self, verb: str, namespace: str, pod: str, container: str, **options: Any) -> Any:
        """Attach to, or exec in, a container. Returns the Kubernetes client's open channel."""
        if self._proxy.startswith("https:"):
            raise ClusterError(f"cannot {verb} in pod {pod}: that needs an http:// proxy, not {self._proxy}")
        with _LOADING:
            api = client.CoreV1Api(client.ApiClient(self._client.configuration))  # streaming rewires its client
        method = getattr(api, f"connect_get_namespaced_pod_{verb}")
        options |= {"container": container, "stdout": True, "stderr": True, "_preload_content": False}
        return self._call(f"{verb} in pod {pod}", lambda: stream.stream(method, pod, namespace, **options), False)

    def log(
        self, pod: Manifest, container: str, seconds: int, previous: bool = False
    ) -> Iterator[tuple[datetime, str]]:
        """Each line with the time at which its node took it. `previous` is the container's run before this one."""
        path = _path_of(pod | {"kind": "Pod"}, "log")
        query = {"container": container, "sinceSeconds": seconds, "timestamps": True, "previous": previous}
        request = self._client.param_serialize(
            "GET", path, query_params=list(query.items()), auth_settings=["BearerToken"]
        )

        def opened() -> Any:
            if (response := self._client.call_api(*request, _request_timeout=30).response).status != 200:
                refusal = client.ApiException(response.status, _message(response.read()) or response.reason)
                refusal.headers = response.headers
                raise refusal
            return response

        try:
            with closing(self._call("read it", opened, changes_nothing=True)) as response:
                for line in response:
                    stamp, _, text = line.decode(errors="replace").rstrip().partition(" ")
                    with suppress(ValueError):  # the kubelet's own remarks have no time
                        yield datetime.fromisoformat(stamp), text
        except urllib3.exceptions.HTTPError as error:
            raise ClusterError(str(error)) from None

    def request(
        self, method: str, path: str, body: Manifest | None = None, query: Manifest | None = None, kind: str = _JSON
    ) -> Manifest:
        """Plain JSON, since the client's typed models are slow to build."""

        def attempt() -> Manifest:
            prepared = self._client.param_serialize(
                method,
                path,
                query_params=list((query or {}).items()),
                header_params={"Accept": _JSON, "Content-Type": kind},
                body=body,
                auth_settings=["BearerToken"],
            )
            response = self._client.call_api(*prepared, _request_timeout=30)
            try:
                reply: Manifest = dict(json.loads(response.read()))
            except (TypeError, ValueError):
                if response.status < 300:
                    raise urllib3.exceptions.ProtocolError("its answer is cut short, or is not JSON") from None
                reply = {}
            if response.status < 300:
                return reply
            refusal = client.ApiException(response.status, reply.get("message") or response.reason)
            refusal.headers = response.headers
            raise refusal

        return self._call(f"{method} {path}", attempt, method == "GET" or "dryRun" in (query or {}))

    def _optional(self, method: str, path: str, query: Manifest | None = None) -> Manifest | None:
        try:
            return self.request(method, path, query=query)
        except ClusterError as error:
            if error.status == 404:
                return None
            raise

    def _call(self, action: str, attempt: Callable[[], T], changes_nothing: bool) -> T:
        try:
            return on_retry_after_error(
                _BACKOFF,
                lambda error: _is_throttled(error) or (changes_nothing and _may_pass(error)),
                attempt,
                lambda seconds: time.sleep(min(seconds, _LONGEST_PAUSE)),
            )
        except client.ApiException as error:
            # A refused stream has no status, and its reason holds the whole response.
            told = re.search(r'"message":("(?:[^"\\]|\\.)*")', str(error.reason).replace("\\\\", "\\"))
            reason = told[1][1:-1].replace('\\"', '"') if told and not error.status else error.reason
            raise ClusterError(f"cannot {action}: {reason}", error.status) from None
        except urllib3.exceptions.HTTPError as error:
            cause, way = getattr(error, "reason", error), self._proxy and f" through {self._proxy}"
            raise ClusterError(f"cannot reach {self._client.configuration.host}{way}: {cause}") from None


def _message(body: bytes) -> str | None:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(body)["message"])
    return None


def _is_throttled(error: Exception) -> bool:
    return _status(error) == 429 or "Handshake status 429" in str(getattr(error, "reason", ""))


def _may_pass(error: Exception) -> bool:
    """Not a timeout or a refused connection, so that a server that is gone is reported at once."""
    if status := _status(error):
        return status in (502, 503, 504) or is_retry_after_response(error)
    causes = (each for each in (getattr(error, "reason", None), *error.args) if isinstance(each, Exception))
    return isinstance(error, _CUT_SHORT) or any(map(_may_pass, causes))


def _status(error: Exception) -> int | None:
    """None for admission's refusal, since a webhook may give it any status."""
    return error.status if isinstance(error, client.ApiException) and "denied the request" not in error.reason else None


def _path_of(target: Manifest, subresource: str = "") -> str:
    metadata, version = target["metadata"], target.get("apiVersion")
    return _path(target["kind"], metadata.get("namespace"), metadata["name"], subresource, version=version)


def _path(kind: str, namespace: str | None, *names: str, version: str | None = None) -> str:
    plural = f"{kind.lower()}s".replace("policys", "policies").replace("classs", "classes")
    parts = [*(("namespaces", namespace) if namespace else ()), plural, *filter(None, names)]
    return "/".join([_root(version or API_VERSIONS[kind]), *(quote(part, safe="") for part in parts)])


def _root(version: str) -> str:
    return f"{'/apis' if '/' in version else '/api'}/{version}"


def wait_for(what: str, condition: Callable[[], T | None], seconds: float = 180) -> T:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise ClusterError(f"gave up after {seconds:.0f} s waiting for {what}")
        time.sleep(0.25)
    return value
