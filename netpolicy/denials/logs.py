"""Containers' logs, a line at a time."""

import json
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from typing import Any

import urllib3
from kubernetes import client

from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.render.layout import Manifest


class Logs(Cluster):
    def read(self, pod: Manifest, container: str, seconds: int, previous: bool) -> Iterator[tuple[datetime, str]]:
        """Each line with the time at which its node took it. `previous` is the container's run before this one."""
        path = "/api/v1/namespaces/{namespace}/pods/{name}/log".format_map(pod["metadata"])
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


def _message(body: bytes) -> str | None:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(body)["message"])
    return None
