"""The policy for a CNI that balances Services inside the socket, as Cilium does when it replaces kube-proxy.

There, connect() swaps a Service's address and port for those of one of its pods. That has two effects in a pod:

- The firewall never sees a Service's address. So it opens the pod ranges, on the ports behind each Service that the
  pod may use, and the NetworkPolicy alone chooses among the pods. Our servers get rare ports for that reason.
- A packet that the firewall redirects to a Service goes nowhere, since it passes no connect(). So unmodified clients
  are redirected to a forwarder in their own pod, which connects to the gateway's Service.

Invariant: the pod ranges are never opened on port 443 or 53, nor where they hold metadata or the control plane.
"""

from collections.abc import Iterator, Mapping, Sequence
from ipaddress import ip_address
from typing import Any, Self

from pydantic import Field

from netpolicy.core import ports
from netpolicy.core.document import PolicyError
from netpolicy.core.fields import Cidrs
from netpolicy.core.peers import NEVER_OPENED, MovingDependency
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Network

LOOPBACK = {4: ip_address("127.0.0.1"), 6: ip_address("::1")}  # where the forwarder listens


class BalancedPolicy(Policy):
    """Its settings and digest are those of the plain policy, which is all that clients see."""

    pod_cidrs: Cidrs = Field(default=(), exclude=True)
    pod_ports: tuple[tuple[int, str], ...] = Field(default=(), exclude=True)
    """The pods' ports behind the Services of exceptions and the proxy, each with whose it is."""

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        return super().model_copy(update={"pod_cidrs": self.pod_cidrs, "pod_ports": self.pod_ports, **(update or {})})

    @property
    def pod_ranges(self) -> tuple[Network, ...]:
        """Less what is never opened."""
        return self.ranges_of(MovingDependency(host="pods", port=ports.CANARY_OPEN, cidrs=self.pod_cidrs, reason="-"))


def balanced(policy: Policy, pod_cidrs: Sequence[Network], pod_ports: Sequence[tuple[int, str]]) -> BalancedPolicy:
    if not pod_cidrs:
        raise PolicyError("socket_balancing: needs the pod ranges; list them in cluster_cidrs")
    for port, owner in pod_ports:
        if port in NEVER_OPENED:
            raise PolicyError(
                f"socket_balancing: the pods of {owner} listen on port {port}, which would have to be opened to "
                "every pod; give them another"
            )
    return BalancedPolicy.parse({**policy.settings(), "pod_cidrs": pod_cidrs, "pod_ports": sorted(set(pod_ports))})


def declared_pod_ports(intent: Policy, service_cidrs: Sequence[Network]) -> Iterator[tuple[int, str]]:
    """Where the policy itself tells of the pods behind a Service's address."""
    if intent.proxy and intent.proxy.pods:
        yield intent.proxy.pods.port or intent.proxy.port, "the proxy"
    yield from ((peer.pods.port or peer.port, peer.host) for peer in intent.fixed_exceptions if peer.pods)
    for peer in intent.moving_exceptions:
        if peer.pods and any(cidr.overlaps(services) for cidr in peer.cidrs for services in service_cidrs):
            yield peer.port, peer.host
