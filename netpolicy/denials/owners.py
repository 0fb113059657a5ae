"""Which pod had an address at a given time. A cluster hands a pod's address to another once it has ended."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from ipaddress import ip_address

from netpolicy.cluster.pod_state import container_state, first_container_state, has_ended
from netpolicy.core.ranges import Address
from netpolicy.render.layout import Manifest

_LATE_LINE = timedelta(seconds=2)  # a status has whole seconds, and a line is written after the fact


class Owners:
    def __init__(self, pods: Iterable[Manifest]) -> None:
        self._holders: dict[Address, list[tuple[datetime, Manifest]]] = {}
        for pod in pods:
            if start := started(pod):
                for entry in pod["status"].get("podIPs", ()):
                    self._holders.setdefault(ip_address(entry["ip"]), []).append((start, pod))

    def at(self, address: Address, time: datetime) -> Manifest | None:
        """None if that pod has been deleted."""
        earlier = [(start, pod) for start, pod in self._holders.get(address, ()) if start <= time]
        if not earlier:
            return None
        _, pod = max(earlier, key=lambda holder: holder[0])
        end = ended(pod)
        return None if end and time > end + _LATE_LINE else pod


def started(pod: Manifest) -> datetime | None:
    """The guard's container runs anew whenever the pod gets a new network, and with it a new address."""
    text = first_container_state(pod).get("terminated", {}).get("startedAt") or pod["status"].get("startTime")
    return datetime.fromisoformat(text) if text else None


def ended(pod: Manifest) -> datetime | None:
    if not has_ended(pod):
        return None
    states = (container_state(pod, each["name"]).get("terminated", {}) for each in pod["spec"]["containers"])
    ends = [datetime.fromisoformat(state["finishedAt"]) for state in states if state.get("finishedAt")]
    return max(ends, default=started(pod))


def workload_of(pod: Manifest) -> str:
    """From the pod alone, since a team's Role shows no other kind."""
    metadata = pod["metadata"]
    owners = (each for each in metadata.get("ownerReferences", ()) if each.get("controller"))
    owner = next(owners, {"kind": "Pod", "name": metadata["name"]})
    if owner["kind"] == "ReplicaSet" and (revision := metadata.get("labels", {}).get("pod-template-hash")):
        return f"Deployment {owner['name'].removesuffix(f'-{revision}')}"
    return f"{owner['kind']} {owner['name']}"
