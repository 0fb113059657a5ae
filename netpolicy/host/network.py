"""The four network namespaces, their links and their firewalls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from ipaddress import IPv4Interface, IPv6Interface, ip_interface
from pathlib import Path

from pyroute2 import IPRoute

from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address
from netpolicy.host.machine import FAMILIES, own_addresses
from netpolicy.namespace import Namespace
from netpolicy.render.guard import require_intent
from netpolicy.render.layers.nftables import executor_rules, gateway_rules, node_rules, publishing_rules
from netpolicy.render.layout import EXECUTOR, GATEWAY, RESOLVER, UPLINK

NODE = "node"
MTU = 65520  # the most that pasta takes. No packet of these links goes onto a wire
_LINKS = (UPLINK, RESOLVER, GATEWAY, EXECUTOR)
_EVERYWHERE = {4: "0.0.0.0/0", 6: "::/0"}
_RELAYED = 100  # a routing table


def link_end(link: str, version: int, *, at_the_node: bool = False) -> IPv4Interface | IPv6Interface:
    """From the documentation ranges, where no exception of a real network lies."""
    number, end = _LINKS.index(link), 1 if at_the_node else 2
    return ip_interface(f"198.51.100.{4 * number + end}/30" if version == 4 else f"2001:db8:{number}::{end}/64")


def enforced_policy(intent: Policy, families: Iterable[int]) -> Policy:
    """With the servers' addresses. The host is this cluster's one node, so its addresses are the cluster's."""
    require_intent(intent, direct=False)
    roles = [RESOLVER] if intent.proxy else [RESOLVER, GATEWAY]
    servers = {role: [link_end(role, version).ip for version in sorted(families)] for role in roles}
    public = [address for address in own_addresses() if not intent.denial(address)]
    return intent.model_copy(update={**servers, "cluster_cidrs": [*intent.cluster_cidrs, *public]})


@dataclass(frozen=True)
class Network:
    namespaces: dict[str, Namespace]
    families: set[int]
    name_servers: Sequence[Address]
    """At which the resolver follows the exceptions' names."""

    def connect(self, policy: Policy, published: Sequence[int]) -> None:
        """All but the uplink, which pasta adds."""
        node, executor = self.namespaces[NODE], self.namespaces[EXECUTOR]
        self.load_node_rules(policy)
        self.namespaces[GATEWAY].load(gateway_rules(policy))
        executor.load(executor_rules(policy) + publishing_rules(published))
        node.call(partial(self._set_up_node, published))
        for role in (RESOLVER, GATEWAY, EXECUTOR):
            self.namespaces[role].call(partial(self._set_up_pod, role))

    def load_node_rules(self, policy: Policy, later_addresses: Iterable[Address] = ()) -> None:
        self.namespaces[NODE].load(node_rules(policy, self.name_servers, later_addresses))

    def _set_up_node(self, published: Sequence[int]) -> None:
        _set({"ipv4/ip_forward": 1})
        if 6 in self.families:
            _set({"ipv6/conf/all/forwarding": 1, "ipv6/conf/default/accept_dad": 0})
        with IPRoute() as network:
            network.link("set", ifname="lo", state="up")
            for role in (RESOLVER, GATEWAY, EXECUTOR):
                peer = {"ifname": "eth0", "net_ns_fd": self.namespaces[role].fileno()}
                network.link("add", ifname=role, kind="veth", peer=peer)
                _bring_up(network, role, [link_end(role, version, at_the_node=True) for version in self.families])
            # The relay of a published port speaks from its client's address, and so has to take the replies to that.
            for version in self.families:
                family = FAMILIES[version]
                network.route("add", dst=_EVERYWHERE[version], type="local", scope="host", oif=1, table=_RELAYED)
                for port in published:
                    network.rule("add", family=family, iifname=EXECUTOR, sport_range=f"{port}:{port}", table=_RELAYED)

    def _set_up_pod(self, role: str) -> None:
        _set({"ipv4/ip_unprivileged_port_start": 0, "ipv4/conf/eth0/route_localnet": int(role == EXECUTOR)})
        if 6 in self.families:
            _set({"ipv6/conf/eth0/accept_dad": 0})
        with IPRoute() as network:
            network.link("set", ifname="lo", state="up")
            _bring_up(network, "eth0", [link_end(role, version) for version in self.families])
            for version in self.families:
                node = link_end(role, version, at_the_node=True).ip
                network.route("add", dst=_EVERYWHERE[version], gateway=str(node))


def new_namespaces(folder: Path) -> dict[str, Namespace]:
    return {role: Namespace.new(folder / role, f"the {role}") for role in (NODE, RESOLVER, GATEWAY, EXECUTOR)}


def _bring_up(network: IPRoute, link: str, addresses: Iterable[IPv4Interface | IPv6Interface]) -> None:
    [index] = network.link_lookup(ifname=link)
    network.link("set", index=index, state="up", mtu=MTU)
    for address in addresses:
        network.addr("add", index=index, address=str(address.ip), prefixlen=address.network.prefixlen)


def _set(settings: dict[str, int]) -> None:
    """Those of this thread's namespace."""
    for name, value in settings.items():
        Path("/proc/sys/net", name).write_text(str(value))
