"""A fixed set of callback receivers. It only narrows: a forbidden address stays forbidden."""

from collections.abc import Iterable
from functools import cached_property
from typing import Self

from pydantic import model_validator

from netpolicy.core.document import Section
from netpolicy.core.fields import Cidrs, HostPattern
from netpolicy.core.names import patterns_for
from netpolicy.core.ranges import Address, Network
from netpolicy.core.table import collapse, contains


class Partner(Section):
    """A receiver known by name, by address, or by both as a pair."""

    host: HostPattern | None = None
    """A hostname, or `*.domain` for every name under a domain. Absent: any name at `cidrs`."""
    cidrs: Cidrs = ()
    """The receiver's addresses. Absent: wherever `host` resolves to, if that is public."""

    @model_validator(mode="after")
    def _require_host_or_cidrs(self) -> Self:
        if not self.cidrs and (self.host is None or "cidrs" in self.model_fields_set):
            raise ValueError("a partner needs a host, a list of cidrs that is not empty, or both")
        return self


def merge(partners: Iterable[Partner]) -> tuple[Partner, ...]:
    """One entry a host, in order, without those that a wildcard already says."""
    ranges: dict[str, list[Network]] = {}
    for partner in partners:
        host = partner.host or ""
        if host in ranges and bool(ranges[host]) != bool(partner.cidrs):
            raise ValueError(f"{host} is listed both with and without cidrs; keep one")
        ranges.setdefault(host, []).extend(partner.cidrs)
    merged = {host: collapse(cidrs) for host, cidrs in sorted(ranges.items())}

    def redundant(host: str) -> bool:
        wider = (merged[pattern] for pattern in patterns_for(host) if pattern != host and pattern in merged)
        return next(wider, None) == merged[host]

    return tuple(
        Partner.parse({key: value for key, value in (("host", host), ("cidrs", cidrs)) if value})
        for host, cidrs in merged.items()
        if not redundant(host)
    )


class PartnerSet:
    """Answers every question about partners, for the client, the renderers and verification alike.

    It knows nothing of forbidden addresses and internal names. Those are judged first, and elsewhere.
    """

    def __init__(self, partners: Iterable[Partner] | None, egress_hosts: Iterable[str] = ()) -> None:
        self.restricts = partners is not None
        """False where the policy lists no partners, so that any public host may be called back."""
        self.ranges = {partner.host: partner.cidrs for partner in partners or ()}
        """Each host pattern's addresses, or () for wherever it resolves. Under None are those open to any name."""
        self.egress_hosts = tuple(egress_hosts)

    @property
    def restricts_names(self) -> bool:
        """Whether a name can be refused before it is looked up. A partner known by address alone may have any name."""
        return self.restricts and None not in self.ranges

    def admits_name(self, host: str) -> bool:
        """Whether a callback to this name is allowed at some address."""
        return not self.restricts_names or self._ranges_of(host) is not None

    def admits(self, host: str | None, address: Address) -> bool:
        """Whether a callback may go to this address under this name. A URL that holds an address has no name."""
        if not self.restricts:
            return True
        named = self._ranges_of(host) if host else None
        return named == () or contains(named or (), address) or contains(self.ranges.get(None, ()), address)

    def admits_address(self, address: Address) -> bool:
        """Whether a callback to this address is allowed under some name."""
        return not self.restricts or any(not cidrs or contains(cidrs, address) for cidrs in self.ranges.values())

    def is_egress_host(self, host: str) -> bool:
        return any(pattern in self.egress_hosts for pattern in patterns_for(host))

    def resolves(self, host: str) -> bool:
        """Whether the pod may look this name up."""
        return self.open_patterns is None or not self.open_patterns.isdisjoint(patterns_for(host))

    @cached_property
    def open_patterns(self) -> frozenset[str] | None:
        """The names that the pod may look up. None: all."""
        return frozenset((*filter(None, self.ranges), *self.egress_hosts)) if self.restricts_names else None

    @cached_property
    def open_ranges(self) -> tuple[Network, ...] | None:
        """The only ranges that the pod needs, if addresses alone can say so. None: any public address."""
        if not self.restricts or self.egress_hosts or not all(self.ranges.values()):
            return None
        return collapse(cidr for cidrs in self.ranges.values() for cidr in cidrs)

    def _ranges_of(self, host: str) -> tuple[Network, ...] | None:
        """Those of the narrowest pattern that matches."""
        return next((self.ranges[pattern] for pattern in patterns_for(host) if pattern in self.ranges), None)
