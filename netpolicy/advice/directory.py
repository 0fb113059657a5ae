"""Whose an address is, as far as the cluster tells."""

from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from ipaddress import ip_address, ip_network

from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.pod_state import has_ended
from netpolicy.core.ranges import Address, Network
from netpolicy.core.table import collapse
from netpolicy.render.layout import Manifest


@dataclass
class Service:
    namespace: str
    name: str
    spec: Manifest
    external: list[str]
    """Its addresses for clients outside the cluster."""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def headless(self) -> bool:
        return self.spec.get("clusterIP") == "None"


@dataclass
class Member:
    """One endpoint of a Service."""

    service: Service
    address: Address
    hostname: str
    """Its own label under the Service's name, if it has one."""
    ports: list[int]


class Directory:
    """Each kind is read when it is first needed. Whoever may not list it everywhere gets `namespace` alone."""

    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self._cluster, self._namespace = cluster, namespace

    def _list(self, kind: str) -> list[Manifest]:
        for namespace in (None, self._namespace):
            try:
                return list(self._cluster.list(kind, namespace))
            except ClusterError as error:
                if error.status != HTTPStatus.FORBIDDEN:
                    raise
        return []

    @cached_property
    def service_at(self) -> dict[Address, Service]:
        listed = ((ip, service) for service in self.services.values() for ip in service.spec.get("clusterIPs", ()))
        return {ip_address(ip): service for ip, service in listed if ip != "None"}

    @cached_property
    def service_behind(self) -> dict[Address, Service]:
        """By the address of its load balancer."""
        return {ip_address(ip): service for service in self.services.values() for ip in service.external}

    @cached_property
    def members(self) -> list[Member]:
        return [
            Member(service, ip_address(address), endpoint.get("hostname", ""), _ports(part))
            for part in self._list("EndpointSlice")
            if part["addressType"] != "FQDN" and (service := self.services.get(_service_of(part)))
            for endpoint in part.get("endpoints") or ()
            for address in endpoint["addresses"]
        ]

    @cached_property
    def pod_at(self) -> dict[Address, Manifest]:
        """The metadata alone."""
        return {
            ip_address(entry["ip"]): pod["metadata"]
            for pod in self._list("Pod")
            if not pod["spec"].get("hostNetwork") and not has_ended(pod)
            for entry in pod["status"].get("podIPs", ())
        }

    @cached_property
    def node_at(self) -> dict[Address, str]:
        return {
            ip_address(entry["address"]): node["metadata"]["name"]
            for node in self._nodes
            for entry in node["status"].get("addresses", ())
            if entry["type"].endswith("IP")
        }

    @cached_property
    def pod_ranges(self) -> tuple[Network, ...]:
        return collapse(ip_network(cidr) for node in self._nodes for cidr in node.get("spec", {}).get("podCIDRs", ()))

    @cached_property
    def _nodes(self) -> list[Manifest]:
        return self._list("Node")

    @cached_property
    def services(self) -> dict[str, Service]:
        return {str(service): service for service in map(_service, self._list("Service"))}


def _service(found: Manifest) -> Service:
    ingress = found.get("status", {}).get("loadBalancer", {}).get("ingress", ())
    external = [*found["spec"].get("externalIPs", ()), *(entry["ip"] for entry in ingress if "ip" in entry)]
    return Service(found["metadata"]["namespace"], found["metadata"]["name"], found["spec"], external)


def _service_of(part: Manifest) -> str:
    metadata = part["metadata"]
    return f"{metadata['namespace']}/{metadata.get('labels', {}).get('kubernetes.io/service-name')}"


def _ports(part: Manifest) -> list[int]:
    return [each.get("port") for each in part.get("ports") or ()]
