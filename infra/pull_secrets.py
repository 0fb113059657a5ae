"""Pull secrets for the guard's image. Pods of both namespaces run it, and a pod can use only its own namespace's."""

import re
from collections.abc import Iterator, Mapping, Sequence

from netpolicy import PolicyError
from netpolicy.cluster.api import Cluster, wait_for
from netpolicy.render.layout import Manifest, manifest, servers_namespace

_REFERENCE = re.compile(r"(?:([a-z0-9-]+)/)?([a-z0-9.-]+)")
_TYPES = ("kubernetes.io/dockerconfigjson", "kubernetes.io/dockercfg")


def origins(references: Sequence[str], namespace: str) -> dict[str, str]:
    """By each Secret's name, the namespace that holds it."""
    found = {}
    for reference in [references] if isinstance(references, str) else references:
        if not (parts := _REFERENCE.fullmatch(reference)):
            raise PolicyError(f"image_pull_secrets: {reference!r:.80} is neither a Secret's name nor namespace/name")
        found[parts[2]] = parts[1] or namespace
    return found


def copies(cluster: Cluster | None, wanted: Mapping[str, str], namespace: str, seconds: float) -> Iterator[Manifest]:
    """What the two namespaces lack. It waits for an original, which another resource of the program may be making."""
    for name, origin in wanted.items():
        body = _original(cluster, name, origin, seconds) if cluster else {"type": _TYPES[0], "data": {}}
        for home in (namespace, servers_namespace(namespace)):
            if home != origin:
                yield manifest("Secret", name, home, type=body["type"], data=body["data"])


def _original(cluster: Cluster, name: str, origin: str, seconds: float) -> Manifest:
    what = f"the Secret {origin}/{name} of image_pull_secrets"
    secret = wait_for(what, lambda: cluster.get("Secret", name, origin), seconds)
    if secret["type"] not in _TYPES:
        raise PolicyError(f"image_pull_secrets: {origin}/{name} has the type {secret['type']}, not {_TYPES[0]}")
    return secret
