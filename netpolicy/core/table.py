"""Rules flattened into the one table that every layer reads.

Invariant: a table's spans are sorted and disjoint, and each names the narrowest rule that covers it.
So no layer needs to agree with another on precedence, or to express "denied, except for".
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from ipaddress import IPv4Network, IPv6Network, collapse_addresses, summarize_address_range
from itertools import pairwise
from typing import Any, NamedTuple

from netpolicy.core.ranges import WELL_KNOWN_NAT64, Address, Network, Rule

FAMILIES = (4, 6)


class Span(NamedTuple):
    first: Address
    last: Address
    rule: Rule

    def networks(self) -> Iterator[Network]:
        return summarize_address_range(self.first, self.last)


def collapse(networks: Iterable[Network]) -> tuple[Network, ...]:
    """The fewest networks that cover the same addresses, in order, IPv4 first."""
    families: dict[int, list[Any]] = {family: [] for family in FAMILIES}
    for network in networks:
        families[network.version].append(network)
    return tuple(network for family in families.values() for network in collapse_addresses(family))


def without(networks: Iterable[Network], holes: Iterable[Network]) -> tuple[Network, ...]:
    """What is left of the networks, collapsed."""
    left: list[Any] = list(networks)
    for hole in holes:
        touched = [network for network in left if network.overlaps(hole)]
        left = [network for network in left if network not in touched]
        left += [part for each in touched if each.prefixlen < hole.prefixlen for part in each.address_exclude(hole)]
    return collapse(left)


def contains(collapsed: Sequence[Network], inner: Address | Network) -> bool:
    """Whether a result of `collapse` holds an address, or all of a network."""
    first, last = (inner[0], inner[-1]) if isinstance(inner, Network) else (inner, inner)
    index = bisect_right(collapsed, (first.version, int(first)), key=lambda n: (n.version, int(n.network_address)))
    return index > 0 and last in collapsed[index - 1]


class Table:
    def __init__(self, rules: Sequence[Rule], nat64_prefixes: Iterable[IPv6Network]) -> None:
        carried = [
            Rule(network, rule.category, f"{rule.network} behind NAT64")
            for prefix in (WELL_KNOWN_NAT64, *nat64_prefixes)
            for rule in rules
            if isinstance(rule.network, IPv4Network)
            for network in _behind_nat64(prefix, rule.network)
        ]
        self.rules = (*rules, *carried)
        self.spans = {f: tuple(_flatten([r for r in self.rules if r.network.version == f])) for f in FAMILIES}
        self._starts = {family: [int(span.first) for span in spans] for family, spans in self.spans.items()}

    def find(self, address: Address) -> Rule | None:
        """The rule that forbids this address."""
        return self._between(address, address)

    def overlap(self, network: Network) -> Rule | None:
        """A rule that forbids some of this network."""
        return self._between(network.network_address, network.broadcast_address)

    def covers(self, network: Network) -> bool:
        """Whether all of this network is forbidden."""
        return contains(self.networks[network.version], network)

    @cached_property
    def networks(self) -> dict[int, tuple[Network, ...]]:
        """Every forbidden address of each family, in as few networks as possible."""
        return {f: tuple(network for span in _joined(self.spans[f]) for network in span.networks()) for f in FAMILIES}

    def _between(self, first: Address, last: Address) -> Rule | None:
        # Both families forbid address zero, so some span always starts at or before `last`.
        span = self.spans[last.version][bisect_right(self._starts[last.version], int(last)) - 1]
        return span.rule if int(span.last) >= int(first) else None


def _flatten(rules: list[Rule]) -> Iterator[Span]:
    """Sweep from edge to edge. Networks nest or stay apart, so the open ones form a stack, narrowest on top."""
    address = type(rules[0].network.network_address)
    opening: dict[int, list[Rule]] = {}
    for rule in sorted(rules, key=lambda rule: -rule.network.prefixlen):  # among equals, the first wins
        opening.setdefault(int(rule.network.network_address), []).insert(0, rule)
    edges = {*opening, *(int(rule.network.broadcast_address) + 1 for rule in rules)}
    nat64 = range(int(WELL_KNOWN_NAT64.network_address), int(WELL_KNOWN_NAT64.broadcast_address) + 1)

    stack: list[Rule] = []
    for start, end in pairwise(sorted(edges)):
        while stack and int(stack[-1].network.broadcast_address) < start:
            stack.pop()
        stack += opening.get(start, [])
        # The well-known NAT64 prefix is a hole in ::/3, and in no other rule.
        if stack and not (start in nat64 and len(stack) == 1):
            yield Span(address(start), address(end - 1), stack[-1])


def _joined(spans: Sequence[Span]) -> list[Span]:
    """Spans that touch become one, under the first one's rule."""
    joined: list[Span] = []
    for span in spans:
        if joined and int(joined[-1].last) + 1 == int(span.first):
            joined[-1] = joined[-1]._replace(last=span.last)
        else:
            joined.append(span)
    return joined


def _behind_nat64(prefix: IPv6Network, inner: IPv4Network) -> Iterator[IPv6Network]:
    """The addresses under `prefix` that carry one of `inner`, laid out by RFC 6052, section 2.2."""

    def network(bits: str) -> IPv6Network:
        return IPv6Network((int(bits.ljust(128, "0"), 2), len(bits)))

    bits = f"{prefix.network_address:b}"[: prefix.prefixlen] + f"{inner.network_address:b}"[: inner.prefixlen]
    if prefix.prefixlen == 96 or len(bits) <= 64:
        yield network(bits)
        return
    # The IPv4 address skips bits 64 to 71. They must be zero, but a translator might not look.
    yield network(bits[:64] + "0" * 8 + bits[64:])
    yield from (network(bits[:64] + "0" * zeros + "1") for zeros in range(8))
