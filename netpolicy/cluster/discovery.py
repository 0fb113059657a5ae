"""The cluster's own addresses, which are denied whether or not anybody listed them."""

import re
import socket
from collections.abc import Iterator
from ipaddress import ip_address, ip_network

from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.core.document import PolicyError
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address, Network
from netpolicy.core.table import FAMILIES
from netpolicy.render.facts import PLACEHOLDERS, Options
from netpolicy.render.guard import Guard
from netpolicy.render.layout import CANARY, Manifest, manifest


def with_cluster_addresses(guard: Guard, cluster: Cluster) -> Guard:
    intent = guard.intent
    pods: list[Network] = []
    of_nodes: list[Network] = []
    some_node_has_no_range = False
    for node in cluster.list("Node"):
        told = node.get("spec", {}).get("podCIDRs", [])
        some_node_has_no_range |= not told
        pods += map(ip_network, told)
        of_nodes += map(ip_network, _node_addresses(node))
    if (some_node_has_no_range or not pods) and not intent.cluster_cidrs:
        raise PolicyError("cluster_cidrs: is required, since this cluster does not tell its pod range")

    services = _service_ranges(cluster) or guard.found.service_cidrs
    if not services:
        _require_services_denied(intent, cluster)
    return guard.with_found(
        families=sorted({network.version for network in (*pods, *services)}) if services else FAMILIES,
        service_cidrs=services,
        control_plane_cidrs=control_plane(cluster, guard.options),
        # Nodes come and go. Leaving out what is denied anyway keeps the policy from changing with them.
        node_cidrs=[network for network in (*pods, *of_nodes) if not intent.table.covers(network)],
    )


def addresses_in_use(cluster: Cluster, options: Options) -> Iterator[tuple[str, Address]]:
    """Every address of a node, pod, Service or API server, with its owner."""
    for node in cluster.list("Node"):
        yield from ((f"node {node['metadata']['name']}", address) for address in _node_addresses(node))
    yield from (("the API server", address) for address in control_plane(cluster, options))
    for pod in cluster.list("Pod"):
        owner = "pod {namespace}/{name}".format_map(pod["metadata"])
        yield from ((owner, ip_address(entry["ip"])) for entry in pod["status"].get("podIPs", []))
    yield from _service_addresses(cluster)


def control_plane(cluster: Cluster, options: Options) -> list[Address]:
    """The API server as pods reach it, and as the kubeconfig does."""
    found = _resolved_host(cluster) if options.deny_api_host else []
    for service in cluster.list("Service", "default", {"component": "apiserver"}):
        found += service["spec"]["clusterIPs"]
    for part in cluster.endpoint_slices("kubernetes", "default"):
        found += [address for endpoint in part["endpoints"] or () for address in endpoint["addresses"]]
    return [address for address in map(ip_address, dict.fromkeys(found)) if not address.is_loopback]


def _resolved_host(cluster: Cluster) -> list[str]:
    try:
        return [str(info[4][0]) for info in socket.getaddrinfo(cluster.host, None)]
    except OSError as error:
        raise ClusterError(
            f"cannot resolve the API server's name {cluster.host}: {error.strerror}. If only a proxy knows it, "
            "set deny_api_host to false, and list its public addresses in control_plane_cidrs"
        ) from None


def _service_ranges(cluster: Cluster) -> list[Network]:
    served = [cidr for found in cluster.list("ServiceCIDR") for cidr in found["spec"]["cidrs"]]
    told = served or [cidr for address in PLACEHOLDERS[CANARY] for cidr in _range_in_refusal(cluster, address)]
    return [ip_network(cidr) for cidr in told]


def _require_services_denied(intent: Policy, cluster: Cluster) -> None:
    for owner, address in _service_addresses(cluster):
        if not intent.denial(address):
            raise PolicyError(
                f"cluster_cidrs: must hold the Service range, which this cluster does not tell; {owner} has {address}"
            )


def _range_in_refusal(cluster: Cluster, address: str) -> list[str]:
    """Before 1.33 there is no ServiceCIDR, but the API server names the range when it refuses an address outside."""
    spec = {"clusterIP": address, "ports": [{"port": 1}]}
    try:
        cluster.create(manifest("Service", "which-range", "default", spec=spec), dry_run=True)
    except ClusterError as error:
        return re.findall(r"valid IPs is ([0-9a-f.:]+/\d+)", str(error))
    return []


def _service_addresses(cluster: Cluster) -> Iterator[tuple[str, Address]]:
    for service in cluster.list("Service"):
        owner = "Service {namespace}/{name}".format_map(service["metadata"])
        yield from ((owner, ip_address(ip)) for ip in service["spec"].get("clusterIPs", []) if ip != "None")


def _node_addresses(node: Manifest) -> list[Address]:
    entries = node["status"].get("addresses", [])
    return [ip_address(entry["address"]) for entry in entries if entry["type"] in ("InternalIP", "ExternalIP")]
