"""Every Kubernetes object of a guard, from one pure function. Pulumi, `netpolicy render` and verification read it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from netpolicy.core.document import PolicyError
from netpolicy.render.admission.injection import injection
from netpolicy.render.admission.validation import Admission, executor_admission, server_admission
from netpolicy.render.guard import Guard
from netpolicy.render.layout import (
    MAX_OBJECT_BYTES,
    NAME,
    POD_SECURITY_LABEL,
    PRIVILEGED,
    Manifest,
    describe,
    manifest,
    servers_namespace,
)
from netpolicy.render.manifests.archive import stored_bytes
from netpolicy.render.manifests.networkpolicy import network_policies
from netpolicy.render.manifests.pod_config import pod_files
from netpolicy.render.manifests.roles import denials_roles
from netpolicy.render.manifests.servers import SERVERS, ServerObjects
from netpolicy.render.manifests.services import service
from netpolicy.render.pod.modes import mode_of, modes_of

# Measured against the memory limits of the servers and the firewall container.
MAX_PARTNERS = 15_000
MAX_RANGES = 30_000


@dataclass(frozen=True)
class Manifests:
    namespaces: dict[str, Manifest]
    """`servers`, and `executors` if the guard makes it."""
    services: dict[str, Manifest]
    """By role."""
    servers: dict[str, ServerObjects]
    """By role."""
    network_policies: dict[str, Manifest]
    """By name."""
    server_admission: Admission
    executor_admission: dict[str, Admission]
    """By subject."""
    injection: Admission | None
    """None where the cluster serves no MutatingAdmissionPolicy, and while the guard is being taken off."""
    pod_config: Manifest
    roles: dict[str, Manifest]
    """For a team to be bound to."""

    @property
    def admission(self) -> list[Manifest]:
        pairs = (*self.executor_admission.values(), self.server_admission, self.injection or ())
        return [each for pair in pairs for each in pair]

    def __iter__(self) -> Iterator[Manifest]:
        """In an order in which they can be applied."""
        yield from self.admission
        yield from self.namespaces.values()
        yield from self.network_policies.values()
        yield self.pod_config
        yield from self.roles.values()
        yield from self.services.values()
        yield from (each for server in self.servers.values() for each in server)


def manifests(guard: Guard) -> Manifests:
    """Raises PolicyError for a guard that no cluster could hold."""
    options, found, home = guard.options, guard.found, servers_namespace(guard.options.namespace)
    _check_counts(guard)
    # Pod Security cannot exempt the firewall container, so our admission policies stand in for it.
    level = PRIVILEGED if mode_of(guard).has_firewalls else {POD_SECURITY_LABEL: "restricted"}
    namespaces = {"servers": manifest("Namespace", home, labels=level)}
    if options.owns_namespace:
        is_lifted = options.in_force and any(mode.has_firewalls for mode in modes_of(guard))
        namespaces["executors"] = manifest("Namespace", options.namespace, labels=PRIVILEGED if is_lifted else {})
    rendered = Manifests(
        namespaces=namespaces,
        services={role: service(role, home, found) for role in found.services},
        servers={role: server.objects(guard) for role, server in SERVERS.items() if role in found.services},
        network_policies=network_policies(guard),
        server_admission=server_admission(options),
        executor_admission=executor_admission(guard),
        injection=injection(guard),
        pod_config=manifest("ConfigMap", NAME, options.namespace, data=pod_files(guard)),
        roles=denials_roles(options.namespace),
    )
    for each in rendered:
        _check_size(each)
    return rendered


def _check_counts(guard: Guard) -> None:
    policy = guard.policy
    names = len(policy.listed.ranges) + len(policy.egress_hosts) + len(policy.deny_domains)
    if names > MAX_PARTNERS:
        raise PolicyError(f"the policy has {names:,} partners and other names; the limit is {MAX_PARTNERS:,}")
    lists = (policy.cluster_cidrs, policy.control_plane_cidrs, policy.deny_cidrs, *policy.listed.ranges.values())
    if (ranges := sum(map(len, lists))) > MAX_RANGES:
        raise PolicyError(f"the policy and the cluster have {ranges:,} address ranges; the limit is {MAX_RANGES:,}")


def _check_size(rendered: Manifest) -> None:
    is_config = rendered["kind"] == "ConfigMap"
    size = stored_bytes(rendered) if is_config else len(json.dumps(rendered, separators=(",", ":")))
    if size > MAX_OBJECT_BYTES:
        raise PolicyError(
            f"{describe(rendered)} would take {size:,} bytes, and the limit is {MAX_OBJECT_BYTES:,}; "
            "join ranges, or put partners under a wildcard"
        )
