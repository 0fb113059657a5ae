"""The sidecar that takes unmodified clients to the gateway under socket balancing. `balancing` tells why.

It is no layer of the guard. It has no privilege and judges nothing, and without it those clients are refused.
"""

from netpolicy.core import ports
from netpolicy.core.policy import Policy
from netpolicy.render.layers.balancing import LOOPBACK, BalancedPolicy
from netpolicy.render.layout import NAME, Manifest
from netpolicy.render.pod.containers import unprivileged
from netpolicy.render.text import socket_text

FORWARDER = f"{NAME}-forwarder"

_LISTENING = f"until grep -qs ':{ports.FORWARDER:X} ' /proc/net/tcp /proc/net/tcp6; do sleep 0.05; done"


def forwarder(policy: Policy, image: str) -> Manifest | None:
    """None where pods need none. It holds its own config, which like the gateway's address never changes."""
    if not (isinstance(policy, BalancedPolicy) and policy.gateway):
        return None
    families = sorted({address.version for address in policy.gateway})
    config = [
        "global",
        "  fd-hard-limit 20000",  # two a connection; unlike maxconn, it gives way to a lower limit of the node's
        "  nbthread 1",
        "listen unmodified_clients",
        *(f"  bind {socket_text(LOOPBACK[family], ports.FORWARDER)}" for family in families),
        "  timeout connect 5s",
        "  timeout client 24d",  # the gateway ends idle connections
        "  timeout server 24d",
        "  timeout client-fin 30s",
        "  option srvtcpka",
        f"  server gateway {socket_text(policy.gateway[0], ports.GATEWAY_SNI)}",
    ]
    # `timeout 0` only passes on the kubelet's SIGTERM, which HAProxy would ignore as the first process.
    script = "\n".join(["exec timeout 0 /usr/sbin/haproxy -db -f /dev/stdin <<END", *config, "END"])
    return {
        "name": FORWARDER,
        "image": image,
        "command": ["/bin/sh", "-c", script],
        "restartPolicy": "Always",
        "securityContext": unprivileged(fixed_user=True),
        # The next container starts only after this.
        "lifecycle": {"postStart": {"exec": {"command": ["timeout", "60", "/bin/sh", "-c", _LISTENING]}}},
    }
