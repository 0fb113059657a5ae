"""The guard's Services. Pods hold their addresses and ports, so neither may change."""

from netpolicy.core import ports
from netpolicy.render.facts import Found
from netpolicy.render.layout import CANARY, GATEWAY, RESOLVER, STEERING, Manifest, labels, manifest

_SERVICE_PORTS: dict[str, list[Manifest]] = {
    RESOLVER: [{"name": p.lower(), "protocol": p, "port": ports.DNS} for p in ("UDP", "TCP")],
    GATEWAY: [{"name": "pinned", "port": ports.GATEWAY_PINNED}, {"name": "by-sni", "port": ports.GATEWAY_SNI}],
    CANARY: [{"name": "open", "port": ports.CANARY_OPEN}, {"name": "closed", "port": ports.CANARY_CLOSED}],
}

_FOR_PODS_WITHOUT_A_FIREWALL: dict[str, list[Manifest]] = {
    STEERING: [each | {"targetPort": ports.STEERED_DNS} for each in _SERVICE_PORTS[RESOLVER]],
    GATEWAY: [
        {"name": "steered", "port": ports.HTTPS, "targetPort": ports.GATEWAY_SNI},
        {"name": "gate", "port": ports.CANARY_OPEN},
    ],
}


def service(role: str, namespace: str, found: Found) -> Manifest:
    listed, addresses = _SERVICE_PORTS.get(role, []), found.services[role]
    if found.socket_balancing:
        listed = [each | {"targetPort": ports.RARE.get(each["port"], each["port"])} for each in listed]
    if found.steering:
        listed = [*listed, *_FOR_PODS_WITHOUT_A_FIREWALL.get(role, [])]
    selector = labels(RESOLVER if role == STEERING else role)
    spec = {"selector": selector, "ports": listed, "ipFamilyPolicy": "PreferDualStack"}
    fixed = {"clusterIP": str(addresses[0]), "clusterIPs": [str(address) for address in addresses]}
    return manifest("Service", role, namespace, spec=spec | fixed)
