"""Asking the kubelet whether an image would start under runAsNonRoot. Nothing else tells a USER's name from a number.

The trial pod's command does not exist, so nothing of the image runs.
"""

import secrets
from contextlib import suppress

from netpolicy.cluster.api import Cluster, ClusterError, wait_for
from netpolicy.cluster.pod_state import container_state, is_refused_as_root
from netpolicy.render.layout import NAME, Manifest, manifest
from netpolicy.render.pod.containers import unprivileged

_SECONDS = 30
_PLACEMENT = ("nodeName", "nodeSelector", "tolerations", "imagePullSecrets", "serviceAccountName")


def starts_without_root(cluster: Cluster, namespace: str, spec: Manifest, container: Manifest) -> bool | None:
    """For a container of that pod spec. None if it cannot be tried, as for want of rights or of room."""
    trial: Manifest = {key: container[key] for key in ("image", "imagePullPolicy", "resources") if key in container}
    trial |= {"name": "trial", "command": ["/no-such-program"], "securityContext": unprivileged()}
    own = {key: spec[key] for key in _PLACEMENT if key in spec}
    own |= {"containers": [trial], "restartPolicy": "Never", "activeDeadlineSeconds": 2 * _SECONDS}
    pod = manifest("Pod", f"{NAME}-survey-{secrets.token_hex(3)}", namespace, spec=own)

    def verdict() -> Manifest | None:
        state = container_state(cluster.counterpart(pod) or {"status": {}}, "trial")
        return state if "terminated" in state or is_refused_as_root(state) else None

    with suppress(ClusterError):
        cluster.delete(pod)  # whoever may not do this leaves no pod behind
        cluster.create(pod)
        try:
            return not is_refused_as_root(wait_for("the kubelet", verdict, _SECONDS))
        finally:
            cluster.delete(pod)
    return None
