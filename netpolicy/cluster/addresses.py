"""The addresses of the guard's Services. Pods and patched workloads hold them, so they never move.

`pulumi destroy` deletes the Services and the record, and leaves the namespaces and their pods. So the servers'
namespace remembers the addresses too.
"""

from collections.abc import Sequence

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.running_pods import RunningPods
from netpolicy.core.document import PolicyError
from netpolicy.render.facts import PLACEHOLDERS
from netpolicy.render.guard import Guard
from netpolicy.render.layout import NAME, describe, manifest, servers_namespace

_ANNOTATION = f"{NAME}/addresses-of-{{}}"


def remember_addresses(cluster: Cluster, guard: Guard) -> None:
    known = {_ANNOTATION.format(role): ",".join(map(str, each)) for role, each in guard.found.services.items()}
    home = manifest("Namespace", servers_namespace(guard.options.namespace))
    cluster.change(home, {"metadata": {"annotations": known}})


def addresses_of(
    cluster: Cluster, namespace: str, role: str, previous: Guard | None, running: RunningPods
) -> Sequence[str]:
    """Placeholders, for a Service that may get any."""
    home = servers_namespace(namespace)
    recorded = [str(address) for address in previous.found.services.get(role, ())] if previous else []
    live: list[str] = (cluster.get("Service", role, home) or {"spec": {"clusterIPs": []}})["spec"]["clusterIPs"]
    if recorded and live and recorded[0] != live[0]:
        raise PolicyError(
            f"Service {home}/{role} is at {live[0]}, and guarded pods look for it at {recorded[0]}. To put it back, "
            f"run: kubectl delete service --namespace {home} {role} && pulumi up --refresh"
        )
    return live or recorded or (_remembered(cluster, home, role) if running.users else ()) or PLACEHOLDERS[role]


def _remembered(cluster: Cluster, home: str, role: str) -> list[str]:
    key = _ANNOTATION.format(role)
    if not (text := (cluster.get("Namespace", home) or {"metadata": {}})["metadata"].get("annotations", {}).get(key)):
        return []
    addresses: list[str] = text.split(",")
    for other in cluster.list("Service"):
        if taken := set(addresses) & set(other["spec"].get("clusterIPs", ())):
            raise PolicyError(
                f"guarded pods look for the {role} at {min(taken)}, which {describe(other)} has taken. To take another "
                f"address, and replace those pods afterwards, run: kubectl annotate namespace {home} {key}-"
            )
    return addresses
