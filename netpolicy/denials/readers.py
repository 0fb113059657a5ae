"""The container in a pod that logs what its firewall refused. Once there it stays, so that logs are all one needs."""

from netpolicy.cluster.api import Cluster, ClusterError, wait_for
from netpolicy.cluster.pod_state import container_state
from netpolicy.render.layout import Manifest
from netpolicy.render.pod.reader import READER_PREFIX, reader

_MOST_READERS = 10  # in one pod's spec. Another is added only when the last has been killed
_SECONDS_TO_START = 60
_NO_RECORD = "its firewall is too old to keep a record; restart the pod"
_NO_RIGHT = (
    "it has no reader yet. `netpolicy denials` adds one when it is run with the right to add ephemeral containers"
)


def reader_in(cluster: Cluster, pod: Manifest) -> str:
    """Its name, once it has read the firewall."""
    earlier = [
        each["name"] for each in pod["spec"].get("ephemeralContainers", ()) if each["name"].startswith(READER_PREFIX)
    ]
    if earlier and _is_running(pod, earlier[-1]):
        return str(earlier[-1])
    if len(earlier) >= _MOST_READERS:
        raise ClusterError(f"{len(earlier)} readers have been killed there; replace the pod")
    is_starting = earlier and "terminated" not in container_state(pod, earlier[-1])
    new = reader(len(earlier) + (not is_starting), pod["spec"]["initContainers"][0]["image"])
    try:
        cluster.change(pod, {"spec": {"ephemeralContainers": [new]}}, "ephemeralcontainers")
    except ClusterError as error:
        raise ClusterError(_NO_RIGHT if error.is_for_want_of_rights else str(error)) from None

    def has_read() -> bool:
        if not (now := cluster.counterpart(pod)):
            raise ClusterError("the pod is gone")
        return _is_running(now, new["name"]) and any(cluster.log(now, new["name"], 2 * _SECONDS_TO_START))

    wait_for("its reader", has_read, _SECONDS_TO_START)
    return str(new["name"])


def _is_running(pod: Manifest, name: str) -> bool:
    state = container_state(pod, name)
    if state.get("terminated", {}).get("exitCode") == 1:
        raise ClusterError(_NO_RECORD)
    return "running" in state
