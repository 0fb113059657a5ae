"""The guard's Services. Pods hold their addresses and ports, so neither may change."""

from collections.abc import Sequence

from netpolicy.core import ports
from netpolicy.core.ranges import Address
from netpolicy.render.layout import CANARY, GATEWAY, RESOLVER, Manifest, labels, manifest

_SERVICE_PORTS: dict[str, list[Manifest]] = {
    RESOLVER: [{"name": p.lower(), "protocol": p, "port": ports.DNS} for p in ("UDP", "TCP")],
    GATEWAY: [{"name": "pinned", "port": ports.GATEWAY_PINNED}, {"name": "by-sni", "port": ports.GATEWAY_SNI}],
    CANARY: [{"name": "open", "port": ports.CANARY_OPEN}, {"name": "closed", "port": ports.CANARY_CLOSED}],
}


def service(role: str, namespace: str, addresses: Sequence[Address], *, rare_targets: bool = False) -> Manifest:
    listed = _SERVICE_PORTS[role]
    if rare_targets:
        listed = [each | {"targetPort": ports.RARE.get(each["port"], each["port"])} for each in listed]
    spec = {"selector": labels(role), "ports": listed, "ipFamilyPolicy": "PreferDualStack"}
    fixed = {"clusterIP": str(addresses[0]), "clusterIPs": [str(address) for address in addresses]}
    return manifest("Service", role, namespace, spec=spec | fixed)
