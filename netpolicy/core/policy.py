"""The policy.

Invariants: it is immutable; settings that mean the same compare equal; and no setting allows a callback
to reach a built-in range.
"""

import hashlib
import json
import os
from functools import cached_property
from ipaddress import IPv6Network
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from netpolicy.core.category import Category
from netpolicy.core.document import MAX_BYTES, PolicyError, Section, read_document
from netpolicy.core.fields import Addresses, Cidr, Cidrs, Hostname, HostPattern, distinct
from netpolicy.core.names import INTERNAL_DOMAINS, domains_of, patterns_for
from netpolicy.core.partners import Partner, PartnerSet, merge
from netpolicy.core.peers import (
    AnyDependency,
    Dependency,
    Endpoint,
    LocalhostPorts,
    MovingDependency,
    ServiceDependency,
    Upstream,
)
from netpolicy.core.ranges import BUILT_IN, Address, Network, Rule
from netpolicy.core.table import Table, collapse, without

POLICY_VARIABLE = "NETPOLICY_FILE"
# Beside a deployed policy file, and not in it, where an older client would refuse or enforce it.
TRIAL_FILE = "partners-on-trial.json"
PARTNER_KEYS = frozenset(("partners", "egress_hosts", "enforce_partners"))

Egress = Literal["gateway", "proxy", "direct"]

_NEVER_A_PEER = {Category.METADATA, Category.LINK_LOCAL, Category.CONTROL_PLANE, Category.UNSPECIFIED}
_NEVER_A_PEER |= {Category.MULTICAST, Category.EMBEDDED_IPV4}
_PUBLIC_RESOLVERS = (
    Upstream.parse({"address": address, "tls_name": "one.one.one.one"})
    for address in ("1.1.1.1", "1.0.0.1", "2606:4700:4700::1111")
)


class Policy(Section):
    """Where callbacks may go, and how they get there."""

    cluster_cidrs: Cidrs = ()
    """The cluster's pod, Service and node ranges."""
    control_plane_cidrs: Cidrs = ()
    """The API server's addresses, public ones above all."""
    deny_cidrs: Cidrs = ()
    """Anything else that looks public and is not, such as a provider's service ranges."""
    deny_domains: tuple[Hostname, ...] = ()
    """Your own internal domains. Each covers its subdomains."""
    nat64_prefixes: tuple[Cidr, ...] = ()
    """Your own NAT64 prefixes. An address under one is also judged by the IPv4 address that it carries."""

    partners: Annotated[tuple[Partner, ...], AfterValidator(merge)] | None = None
    """Absent: any public host. Present: these only. Empty: nobody."""
    egress_hosts: tuple[HostPattern, ...] = ()
    """With partners: hosts that are open to the pod, such as model APIs, but never to a callback."""
    enforce_partners: bool = True
    """False puts those two lists on trial: a public host that they lack is let through, and recorded."""
    exceptions: Annotated[tuple[AnyDependency, ...], AfterValidator(distinct)] = ()
    """The executor's own dependencies: open to the pod, never to a callback."""

    upstreams: Annotated[tuple[Upstream, ...], Field(min_length=1), AfterValidator(distinct)] = (*_PUBLIC_RESOLVERS,)
    """The public resolvers to which the guard's resolver forwards."""
    proxy: Endpoint | None = None
    """An existing HTTP CONNECT proxy, in place of the gateway."""
    resolver: Addresses = ()
    """Where the executor asks for names. Set by the deployment. Absent: the name servers of resolv.conf."""
    gateway: Addresses = ()
    """Where the gateway listens. Set by the deployment. Absent, and with no proxy: direct egress."""
    canary: Addresses = ()
    """The Service through which verification probes the NetworkPolicy. Set by the deployment."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a YAML or JSON file, or raise PolicyError."""
        try:
            with Path(path).open("rb") as file:
                return cls.parse(read_document(file.read(MAX_BYTES + 1)))
        except OSError as error:
            raise PolicyError(f"{path}: {error.strerror}") from None
        except PolicyError as error:
            raise PolicyError(f"{path}: {error}") from None

    @classmethod
    def from_environment(cls) -> Self:
        """The file that NETPOLICY_FILE names, or the defaults if it is not set."""
        path = os.environ.get(POLICY_VARIABLE)
        if path == "":
            raise PolicyError(f"{POLICY_VARIABLE} is set but empty; name a policy file or unset it")
        return cls() if path is None else cls.load(path)

    def denial(self, address: Address) -> Category | None:
        """Why no callback may go to this address, or None for a public one."""
        rule = self.table.find(address)
        return rule.category if rule else None

    def is_internal(self, name: str) -> bool:
        return not self.internal_domains.isdisjoint(domains_of(name))

    def never_opened(self, address: Address) -> Rule | None:
        """The rule that keeps even an exception away from this address."""
        rules = (rule for rule in self.table.rules if rule.category in _NEVER_A_PEER and address in rule.network)
        return None if address.is_loopback else max(rules, key=lambda rule: rule.network.prefixlen, default=None)

    def ranges_of(self, peer: MovingDependency) -> tuple[Network, ...]:
        """Its `cidrs`, less what is never opened. A database often shares its subnet with the API server."""
        closed = {*_NEVER_A_PEER, Category.LOOPBACK}
        return without(peer.cidrs, (rule.network for rule in self.table.rules if rule.category in closed))

    @cached_property
    def moving_ranges(self) -> dict[str, tuple[Network, ...]]:
        """By name: where its addresses may lie. A name has an exception for each of its ports."""
        ranges: dict[str, tuple[Network, ...]] = {}
        for peer in self.moving_exceptions:
            ranges[peer.host] = collapse([*ranges.get(peer.host, ()), *self.ranges_of(peer)])
        return ranges

    @property
    def fixed_exceptions(self) -> list[Dependency]:
        return [peer for peer in self.exceptions if isinstance(peer, Dependency)]

    @property
    def service_exceptions(self) -> list[ServiceDependency]:
        return [peer for peer in self.exceptions if isinstance(peer, ServiceDependency)]

    @property
    def moving_exceptions(self) -> list[MovingDependency]:
        return [peer for peer in self.exceptions if isinstance(peer, MovingDependency)]

    @property
    def localhost_exceptions(self) -> list[LocalhostPorts]:
        return [peer for peer in self.exceptions if isinstance(peer, LocalhostPorts)]

    @property
    def egress(self) -> Egress:
        return "gateway" if self.gateway else "proxy" if self.proxy else "direct"

    @cached_property
    def digest(self) -> str:
        """A short fingerprint, the same for equal policies."""
        return hashlib.sha256(json.dumps(self.settings(), sort_keys=True).encode()).hexdigest()[:12]

    @cached_property
    def table(self) -> Table:
        declared = (
            ("control_plane_cidrs", Category.CONTROL_PLANE),
            ("cluster_cidrs", Category.CLUSTER),
            ("deny_cidrs", Category.OPERATOR_DENIED),
        )
        rules = [Rule(network, category, key) for key, category in declared for network in getattr(self, key)]
        return Table([*BUILT_IN, *rules], (p for p in self.nat64_prefixes if isinstance(p, IPv6Network)))

    @cached_property
    def internal_domains(self) -> frozenset[str]:
        return frozenset((*INTERNAL_DOMAINS, *self.deny_domains))

    @cached_property
    def listed(self) -> PartnerSet:
        return PartnerSet(self.partners, self.egress_hosts)

    @cached_property
    def partner_set(self) -> PartnerSet:
        """The one that is enforced."""
        return self.listed if self.enforce_partners else PartnerSet(None)

    @field_validator("deny_domains")
    @classmethod
    def _widest_domains(cls, domains: tuple[str, ...]) -> tuple[str, ...]:
        listed = set(domains)
        return tuple(sorted(name for name in listed if len(listed.intersection(domains_of(name))) == 1))

    @field_validator("egress_hosts")
    @classmethod
    def _widest_patterns(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        listed = set(patterns)
        return tuple(sorted(name for name in listed if len(listed.intersection(patterns_for(name))) == 1))

    @field_validator("nat64_prefixes")
    @classmethod
    def _nat64_lengths(cls, prefixes: tuple[Network, ...]) -> tuple[Network, ...]:
        for prefix in prefixes:
            if prefix.version != 6 or prefix.prefixlen not in (32, 40, 48, 56, 64, 96):
                raise ValueError(f"{prefix} is not an IPv6 prefix of length 32, 40, 48, 56, 64 or 96")
        return tuple(sorted(set(prefixes)))

    @model_validator(mode="after")
    def _check_hosts(self) -> Self:
        if self.egress_hosts and self.partners is None:
            raise ValueError("egress_hosts: restricts nothing without partners; add partners or remove it")
        if not self.enforce_partners and self.partners is None:
            raise ValueError("enforce_partners: there is no list to try; add partners, which may be []")
        for key, hosts in (("partners", self.listed.ranges), ("egress_hosts", self.egress_hosts)):
            for host in hosts:
                if host and self.is_internal(host):
                    raise ValueError(f"{key}: {host} is an internal name")
        return self

    @model_validator(mode="after")
    def _check_addresses(self) -> Self:
        for cidr in (cidr for cidrs in self.listed.ranges.values() for cidr in cidrs):
            if rule := self.table.overlap(cidr):
                raise ValueError(f"partners: {cidr} overlaps the forbidden range {rule.network} ({rule.category})")
        for upstream in self.upstreams:
            if category := self.denial(upstream.address):
                raise ValueError(f"upstreams: {upstream.address} is not public ({category})")
        if self.proxy and self.gateway:
            raise ValueError("proxy: cannot be used together with gateway")
        peers = [("exceptions", peer.address) for peer in self.fixed_exceptions]
        peers += [("proxy", self.proxy.address)] if self.proxy else []
        peers += [(key, address) for key in ("gateway", "canary") for address in getattr(self, key)]
        for key, address in peers:
            if rule := self.never_opened(address):
                raise ValueError(f"{key}: {address} is in {rule.network} ({rule.category}), which is never opened")
        for peer in self.moving_exceptions:
            if not self.ranges_of(peer):
                raise ValueError(
                    f"exceptions: the cidrs of {peer.host} hold only addresses that are never opened "
                    f"({self.denial(peer.cidrs[0][0])})"
                )
        if both := {peer.host for peer in self.moving_exceptions} & {peer.host for peer in self.fixed_exceptions}:
            raise ValueError(f"exceptions: {min(both)} has both an address and cidrs; give it one or the other")
        return self
