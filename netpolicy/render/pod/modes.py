"""The two ways to hold a pod in: a firewall of its own, or a gate that waits for the NetworkPolicy.

All that differs between them is here. Each puts one container first, which reads one file of the pods' ConfigMap and
ends with that file's checksum as its termination message. If it fails, the pod does not start.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from netpolicy.core import ports
from netpolicy.render.facts import Options
from netpolicy.render.guard import Guard, services_for
from netpolicy.render.layers.balancing import BalancedPolicy
from netpolicy.render.layers.nftables import executor_rules
from netpolicy.render.layout import FIREWALL, FOLDER, GATE, GATEWAY, RESOLVER, RULES_FILE, STEERING, Manifest
from netpolicy.render.pod.aliases import alias_names
from netpolicy.render.pod.containers import MOUNT, unprivileged, with_net_admin
from netpolicy.render.pod.forwarder import forwarder
from netpolicy.render.pod.resources import FIREWALL_MEMORY, resources
from netpolicy.render.pod.security import Ban, no_gvisor


class Mode(ABC):
    container: str
    command: Sequence[str]
    settings_file: str
    program: str
    """It goes into the pods' ConfigMap too."""
    has_firewalls: bool
    """In the servers as well. They take NET_ADMIN, which every level of Pod Security but `privileged` refuses."""
    name_server: str
    """The Service at which a pod's programs look names up. The client always asks the resolver."""
    services: Sequence[str]
    """Those that its pods need, whatever their way out."""
    left_open: Mapping[str, str]

    def first_container(self, options: Options) -> Manifest:
        return {
            "name": self.container,
            "image": options.image,
            "command": list(self.command),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [MOUNT],
            "resources": resources("10m", FIREWALL_MEMORY),
            "securityContext": self.security_context(options),
        }

    def name_servers(self, guard: Guard) -> list[str]:
        return [str(address) for address in getattr(guard.found, self.name_server)]

    def sidecar(self, guard: Guard) -> Manifest | None:
        return None

    def bans(self, guard: Guard) -> list[Ban]:
        return []

    def still_serves(self, old: Guard, new: Guard) -> bool:
        """Whether a pod from the one can do all that a pod from the other could, and no more."""
        return self.openings(old) == self.openings(new)

    @abstractmethod
    def security_context(self, options: Options) -> Manifest: ...

    @abstractmethod
    def settings(self, guard: Guard) -> str: ...

    @abstractmethod
    def openings(self, guard: Guard) -> object:
        """What a pod knows of its ways out. It keeps that for life."""


class _Firewall(Mode):
    container, settings_file, program = FIREWALL, RULES_FILE, "log_firewall.py"
    command = (
        "/bin/sh",
        "-c",
        f"/usr/sbin/nft -f {FOLDER}/{RULES_FILE} && sha256sum < {FOLDER}/{RULES_FILE} > /dev/termination-log",
    )
    has_firewalls = True
    name_server, services = RESOLVER, ()
    left_open = MappingProxyType({})

    def security_context(self, options: Options) -> Manifest:
        return with_net_admin()

    def settings(self, guard: Guard) -> str:
        return executor_rules(guard.firewall_policy)

    def sidecar(self, guard: Guard) -> Manifest | None:
        return forwarder(guard.policy, guard.options.image)

    def bans(self, guard: Guard) -> list[Ban]:
        return [no_gvisor(guard.found.gvisor_classes)]

    def openings(self, guard: Guard) -> object:
        policy = guard.firewall_policy
        fixed = (policy.proxy, *policy.fixed_exceptions, *policy.localhost_exceptions)
        peers = {(peer.address, peer.port) for peer in fixed if peer}
        ranges = {(network, peer.port) for peer in policy.moving_exceptions for network in policy.ranges_of(peer)}
        dialled = (policy.table.networks, policy.partner_set.open_ranges) if policy.egress == "direct" else None
        pods = (policy.pod_cidrs, dict(policy.pod_ports).keys()) if isinstance(policy, BalancedPolicy) else None
        return policy.resolver, policy.gateway, policy.canary, policy.nat64_prefixes, peers, ranges, dialled, pods

    def still_serves(self, old: Guard, new: Guard) -> bool:
        refused = [*old.intent.cluster_cidrs, *old.intent.control_plane_cidrs]
        return super().still_serves(old, new) and all(map(new.policy.table.covers, refused))


class _Gate(Mode):
    container, settings_file, program = GATE, "gate.json", "gate.py"
    command = ("python3", "-I", "-S", f"{FOLDER}/{program}")
    has_firewalls = False
    name_server, services = STEERING, (GATEWAY, STEERING)
    left_open = MappingProxyType(
        {
            "loopback": "a pod reaches its own ports",
            "the node": "a NetworkPolicy need not keep a pod from its own node, its NodePorts or its kubelet",
            "the servers' firewalls": "the gateway has only its NetworkPolicy, and no pod's lookups are limited",
        }
    )

    def security_context(self, options: Options) -> Manifest:
        return unprivileged(fixed_user=options.allow_root)  # or it might take root from its pod

    def settings(self, guard: Guard) -> str:
        """The gate has no use for the aliases. They are here so that its checksum tells which ones a pod has."""
        gateway, both = list(map(str, guard.found.gateway)), [ports.CANARY_OPEN, ports.CANARY_CLOSED]
        return json.dumps({"gateway": gateway, "ports": both, "aliases": alias_names(guard.policy)}, indent=1) + "\n"

    def openings(self, guard: Guard) -> object:
        return self.settings(guard)


WITH_A_FIREWALL, WITH_A_GATE = _Firewall(), _Gate()
_BY_CONTAINER: dict[str, Mode] = {mode.container: mode for mode in (WITH_A_FIREWALL, WITH_A_GATE)}


def mode_of(guard: Guard) -> Mode:
    """That of new pods, and of the servers."""
    return WITH_A_FIREWALL if guard.options.firewall else WITH_A_GATE


def modes_of(guard: Guard) -> list[Mode]:
    """Those that are served and admitted: that one, and after a change the other too."""
    others = (mode for mode in _BY_CONTAINER.values() if mode is not mode_of(guard))
    return [mode_of(guard), *(others if guard.carried.other_mode else ())]


def mode_of_pod(spec: Manifest) -> Mode | None:
    """None for a pod without the guard."""
    first = first_container_of(spec)
    return _BY_CONTAINER[first["name"]] if first else None


def first_container_of(spec: Manifest) -> Manifest | None:
    """The guard's, if it comes before all others."""
    return next((first for first in spec.get("initContainers", [])[:1] if first["name"] in _BY_CONTAINER), None)


def roles_of(guard: Guard) -> list[str]:
    """Of the Services that its pods need."""
    ways_out = services_for(guard.options.egress, *(path.egress for path in guard.carried.earlier_paths))
    return list(dict.fromkeys([*ways_out, *(role for mode in modes_of(guard) for role in mode.services)]))


def what_is_left_open(guard: Guard) -> list[str]:
    """A line for every report, unless nothing is."""
    opened = (f"{what} ({why})" for mode in modes_of(guard) for what, why in mode.left_open.items())
    return [f"without the firewall, these are left open: {listed}"] if (listed := "; ".join(opened)) else []
