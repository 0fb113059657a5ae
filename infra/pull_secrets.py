"""Pull secrets for the guard's image. Pods of both namespaces run it, and a pod can use only its own namespace's."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pulumi

from infra.ownership import require_ours
from infra.resources import resource
from infra.steps import Steps
from netpolicy import PolicyError
from netpolicy.cluster.api import wait_for
from netpolicy.render.layout import has_role, labels, manifest, servers_namespace

_REFERENCE = re.compile(r"(?:([a-z0-9-]+)/)?([a-z0-9.-]+)")
_TYPES = ("kubernetes.io/dockerconfigjson", "kubernetes.io/dockercfg")
_COPY = "pull-secret"  # the role in a copy's labels
_SECONDS_TO_APPEAR = 30


def origins(references: Sequence[str], namespace: str) -> dict[str, str]:
    """By each Secret's name, the namespace that holds it."""
    found = {}
    for reference in [references] if isinstance(references, str) else references:
        if not (parts := _REFERENCE.fullmatch(reference)):
            raise PolicyError(f"image_pull_secrets: {reference!r:.80} is neither a Secret's name nor namespace/name")
        found[parts[2]] = parts[1] or namespace
    return found


async def copy(steps: Steps, wanted: Mapping[str, str], namespace: str) -> None:
    """Into each of the two namespaces that lacks the original. Every update renews the copies."""
    for name, origin in wanted.items():
        original = await _original(steps, name, origin)
        for home in sorted({namespace, servers_namespace(namespace)} - {origin}):
            rendered = manifest("Secret", name, home, labels(_COPY), **original)
            live = await steps.live(rendered)
            require_ours(live, installed=bool(live and has_role(live, _COPY)))
            await steps.add([resource(f"{steps.prefix}-{home}-{name}", rendered, steps.options())])


async def _original(steps: Steps, name: str, origin: str) -> dict[str, Any]:
    """Its type and data. Another resource of the program may be making it, so a preview does without it."""
    what = f"the Secret {origin}/{name} of image_pull_secrets"
    await steps.on_cluster(
        lambda cluster: wait_for(what, lambda: cluster.get("Secret", name, origin), _SECONDS_TO_APPEAR)
    )
    if not (secret := await steps.live(manifest("Secret", name, origin))):
        return {}
    if secret["type"] not in _TYPES:
        raise PolicyError(f"image_pull_secrets: {origin}/{name} has the type {secret['type']}, not {_TYPES[0]}")
    return {"type": secret["type"], "data": pulumi.Output.secret(secret["data"])}
